"""Refs: the proxies through which actors are called."""

from collections.abc import Coroutine
from functools import partial
from typing import Any, NoReturn, TypeVar, cast

from actors._base.class_names import find_annotated_class, qualified_name
from actors._base.errors import UnknownMethod
from actors._calls.actor import Actor
from actors._calls.any_loop import is_task_of, load_bridge, on_trio
from actors._calls.calling import CallTarget, StreamCall, call_target
from actors._calls.descriptions import DESCRIPTION_CODEC
from actors._calls.interface import ANY_SIGNATURE, CallerMethod, interface_of
from actors._calls.scope import CallScope
from actors._calls.unawaited import must_be_awaited
from actors._values.codec import SignatureCodec
from actors._values.references import RefBase, RefContext

A = TypeVar("A", bound=Actor)


class BoundMessage:
    """The value of `ref.method`. Stored notebook code names this class and its `target`."""

    __slots__ = ("_class_name", "_given", "message")

    def __init__(self, target: CallTarget, message: CallerMethod, class_name: str = "") -> None:
        self._given = target
        self._class_name = class_name
        self.message = message

    @property
    def target(self) -> CallTarget:
        return self._given.in_this_process()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._ref_type()(self._given, self._class_name), self.message.name)

    def _ref_type(self) -> "type[Ref]":
        return Ref

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any] | StreamCall:
        target = self._given.in_this_process()
        if not is_task_of(target.scope.actor_host):
            return self._call_from_outside(args, kwargs)
        if self.message.stream:
            return StreamCall(target, self.message, args, kwargs)
        return call_target(target, self.message, args, kwargs)

    def _call_from_outside(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Coroutine[Any, Any, Any]:
        host = self.target.scope.actor_host
        again: Any = partial(BoundMessage.__call__, self, *args, **kwargs)
        if self.message.stream:
            return cast(Any, load_bridge().asyncio_caller(host).block(again))  # type: ignore[no-any-return]
        name = self.message.name
        return must_be_awaited(
            on_trio(host, again), f"{self._given.label}.{name}", f"actors.sync.ref(ref).{name}()"
        )

    @property
    def remote(self) -> NoReturn:
        name = self.message.name
        raise AttributeError(
            f"there is no .remote: call ref.{name}(...) itself. To go on without waiting, use actors.tell, "
            "or in a script actors.sync.submit"
        )

    def __repr__(self) -> str:
        return f"<message {self._given.label}.{self.message.name}>"


class Ref(RefBase):
    """A proxy for an actor. Its only attributes are the methods that can be called on the actor."""

    _given: CallTarget
    """The target that the ref was made with, perhaps in another process. Calls use `_target`."""
    _class: type[Actor] | None
    _class_name: str

    def __init__(self, target: CallTarget, cls: type[Actor] | str) -> None:
        known = None if isinstance(cls, str) else cls
        vars(self).update(_given=target, _class=known, _class_name=qualified_name(known) if known else cls)

    @property
    def _target(self) -> CallTarget:
        return self._given.in_this_process()

    def __getattr__(self, name: str) -> BoundMessage:
        if name.startswith("__"):
            raise AttributeError(name)
        cls = self._find_class()
        if cls is not None:
            message = interface_of(cls).message(name)
        elif name.startswith("_"):
            raise UnknownMethod(f"{name} is private; only public async methods can be called through a ref")
        else:
            # The class is not imported here, and we never import what a message names. The callee checks.
            message = CallerMethod(name, SignatureCodec(f"{self._given.label}.{name}", ANY_SIGNATURE))
        vars(self)[name] = bound = BoundMessage(self._given, message, self._class_name)
        return bound

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a ref has no attributes: add an async method that sets {name!r}, and call it")

    def __dir__(self) -> list[str]:
        cls = self._find_class()
        return [] if cls is None else list(interface_of(cls).handlers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ref) and self._given.id == other._given.id

    def __hash__(self) -> int:
        return hash(self._given.id)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._given, self._class_name)

    def __copy__(self) -> "Ref":
        return self

    def __deepcopy__(self, memo: object) -> "Ref":
        return self

    def __repr__(self) -> str:
        return f"<ref to {self._given.label}>"

    def __describe__(self, context: RefContext) -> list[Any]:
        scope = cast(CallScope, context)
        # A message within this process names one of our endpoints, so only then must the ref connect.
        target = self._target if context is not None and scope.actor_host is cast(Any, scope) else self._given
        return [DESCRIPTION_CODEC.encode(target.describe(self._class_name, scope))]

    def __as_type__(self, annotation: type) -> "Ref":
        cls = self._find_class()
        if cls is None:
            return self if annotation is Actor else type(self)(self._given, annotation)
        if not issubclass(cls, annotation):
            raise TypeError(f"expected a ref to {annotation.__name__}, found one to {cls.__name__}")
        return self

    def _find_class(self) -> type[Actor] | None:
        if (
            self._class is None
            and (found := find_annotated_class(self._class_name))
            and issubclass(found, Actor)
        ):
            vars(self)["_class"] = found
        return self._class


def make_ref(cls: type[A], target: CallTarget) -> A:
    """A ref to `target`, which type checkers take for an instance of `cls`."""
    return cast(A, Ref(target, cls))


def retarget(ref: A, target: CallTarget) -> A:
    """A ref of the same class as `ref`, to `target`."""
    original = cast(Ref, ref)
    return cast(A, type(original)(target, original._class or original._class_name))


def target_of(ref: object) -> CallTarget:
    if not isinstance(ref, Ref):
        advice = "; inside an actor, use actors.current(self)" if isinstance(ref, Actor) else ""
        raise TypeError(f"expected a ref to an actor, not {type(ref).__name__}{advice}")
    return ref._target
