"""The methods of an actor class that can be called through a ref. They are also called its messages."""

import difflib
import functools
import inspect
import operator
import re
import sys
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from actors._base.annotations import signature_of
from actors._base.errors import UnknownMethod
from actors._base.quick_dataclass import dataclass
from actors._base.source_imports import names_for_type_checkers, note_unresolved_annotation
from actors._calls.actor import Actor
from actors._calls.decorators import CONSTRUCTORS, handler_of, is_async, is_generator
from actors._calls.handlers import MethodHandler
from actors._values.codec import SignatureCodec
from actors._values.references import RefContext

ConstructorCall: TypeAlias = tuple[type[Actor], tuple[Any, ...], dict[str, Any]]

ANY_SIGNATURE = inspect.signature(lambda *args, **kwargs: None)
RESERVED = frozenset({"lifespan", "check_health"})


class CallerCodec(Protocol):
    def encode_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], context: RefContext
    ) -> bytes: ...
    def decode_result(self, data: bytes, context: RefContext) -> Any: ...


class CalleeCodec(Protocol):
    def decode_arguments(self, data: bytes, context: RefContext) -> tuple[Sequence[Any], dict[str, Any]]: ...
    def encode_result(self, value: Any, context: RefContext) -> bytes: ...


@dataclass(frozen=True, slots=True)
class CallerMethod:
    """What a caller knows of a method."""

    name: str
    codec: CallerCodec
    idempotent: bool = False
    stream: bool = False
    shielded: bool = False
    keyed: bool = False
    """Whether it is a method of a keyed actor, as far as the caller knows."""


@dataclass(frozen=True, slots=True)
class CalleeMethod:
    """What a callee knows of a method."""

    label: str
    handler: MethodHandler
    codec: CalleeCodec
    duplex: bool = False
    """Whether the handler is an async function that takes a `Duplex` first. Callers see a stream."""
    reports_wait: bool = False
    """Whether the caller is told how long its request waited in the mailbox. See `OutgoingCall.on_waited`."""


class ActorInterface:
    """An actor class's messages. Each one's converters are built once, when it is first used."""

    def __init__(self, cls: type[Actor], *, with_private: bool = False) -> None:
        """`with_private` is for the calls that an actor arranges for itself, such as those of timers."""
        self.cls = cls
        self.options = cls.__actor_options__
        self.handlers: dict[str, MethodHandler] = {}
        self.methods: dict[str, CalleeMethod] = {}
        """A cache of the results of `method`, which the mailboxes of this class share."""
        self._codecs: dict[str, SignatureCodec] = {}
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            if (
                inspect.isfunction(member)
                and not name.startswith("__" if with_private else "_")
                and name not in RESERVED
            ):
                handler = handler_of(member)
                if _is_message(handler):
                    self.handlers[name] = handler.on_asyncio() if self.options.loop == "asyncio" else handler

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None. A notebook's class is pickled with its attributes, and this one is only a cache."""
        return type(None), ()

    @functools.cached_property
    def largest_batch(self) -> int:
        return max((each.batching.max_size for each in self.handlers.values() if each.batching), default=1)

    @functools.cached_property
    def has_blocking_constructor(self) -> bool:
        """Whether the constructor is marked `@blocking`, here or in a base class that it may call."""
        members = (vars(base).get(name) for base in self.cls.__mro__ for name in CONSTRUCTORS)
        return any(hasattr(member, "__actor_blocking__") for member in members)

    def check_unkeyed(self) -> None:
        """Raise `TypeError` if the class cannot run as one ordinary instance."""
        name = self.cls.__name__
        if self.options.keyed:
            raise TypeError(
                f"{name} is keyed, so it runs only as a deployment: use cluster.deploy, and in a test "
                "runtime.testing.open_simulated_cluster"
            )
        for method in (method for method, each in self.handlers.items() if each.readonly):
            raise TypeError(f"{name}.{method}: @actors.readonly is for a class with keyed=True")

    def window(self, concurrency: int | None = None) -> int:
        """How many unfinished calls each calling process may have at one actor."""
        return self.options.mailbox + (concurrency or self.options.concurrency) * self.largest_batch

    def message(self, name: str) -> CallerMethod:
        handler = self._handler(name)
        traits = handler.idempotent, handler.stream, handler.shielded, self.options.keyed
        return CallerMethod(name, self._codec(name), *traits)

    def method(self, name: str) -> CalleeMethod:
        return CalleeMethod(f"{self.cls.__name__}.{name}", self._handler(name), self._codec(name))

    def signature(self, name: str, *, for_json: bool = False) -> inspect.Signature:
        """The method as its callers see it: without `self`, and for one item of a batch or stream.

        JSON does not name its classes, so `for_json` runs the `TYPE_CHECKING` imports that it needs.
        """
        handler = self._handler(name)
        signature = _evaluated_signature(handler.function, self.cls, for_json)
        result = signature.return_annotation
        if handler.stream:
            return signature.replace(return_annotation=_item_type(result))
        if handler.batching:
            [items] = signature.parameters.values()
            annotation = _item_type(items.annotation)
            item = inspect.Parameter(items.name, items.POSITIONAL_ONLY, annotation=annotation)
            return inspect.Signature([item], return_annotation=_without_exceptions(_item_type(result)))
        return signature

    @functools.cached_property
    def constructor(self) -> SignatureCodec:
        """The codec that carries the constructor's arguments to another process."""
        if self.cls.__init__ is object.__init__:
            return SignatureCodec(self.cls.__name__, inspect.Signature())
        return SignatureCodec(self.cls.__name__, _evaluated_signature(self.cls.__init__, self.cls))

    def _codec(self, name: str) -> SignatureCodec:
        if name not in self._codecs:
            label = f"{self.cls.__name__}.{name}"
            self._codecs[name] = SignatureCodec(label, self.signature(name), multipart=True)
        return self._codecs[name]

    def _handler(self, name: str) -> MethodHandler:
        if name not in self.handlers:
            raise UnknownMethod(f"{self.cls.__name__}.{name} is not a message: {self._advice(name)}")
        return self.handlers[name]

    def _advice(self, name: str) -> str:
        member = inspect.getattr_static(self.cls, name, None)
        if name in RESERVED:
            return "the name is reserved, and only the runtime calls it"
        if name.startswith("_"):
            return "it is private; only public async methods can be called through a ref"
        if inspect.isfunction(member) and is_generator(member):
            return "mark the generator @actors.stream"
        if inspect.isfunction(member):
            return "make it an `async def`, or mark it @actors.blocking to run it on a thread"
        if isinstance(member, staticmethod | classmethod):
            return "call it on the class"
        if member is None and name in ("remote", "options"):
            return "call a method by its name, with no .remote or .options; rename __call__ to make it one"
        if member is None and (close := difflib.get_close_matches(name, self.handlers, n=1)):
            return f"did you mean {close[0]!r}?"
        return (
            "a ref has no attributes, so add an async method that returns what you need. "
            f"Its messages are: {', '.join(self.handlers) or 'none'}"
        )


def interface_of(cls: type[Actor]) -> ActorInterface:
    interface = vars(cls).get("__actor_interface__")
    if not isinstance(interface, ActorInterface):
        interface = cls.__actor_interface__ = ActorInterface(cls)  # type: ignore[attr-defined]
    return interface


def function_codec(function: Callable[..., Any]) -> SignatureCodec:
    """The codec for calling a plain function in another process."""
    try:
        signature = _evaluated_signature(function, None)
    except ValueError:
        # Many built-in functions do not say what they take.
        signature = ANY_SIGNATURE
    return SignatureCodec(getattr(function, "__qualname__", repr(function)), signature, multipart=True)


def split_partial(
    function: Callable[..., Any], args: tuple[Any, ...]
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Unwrap any `functools.partial`, and return the inner function with all of its arguments."""
    kwargs: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        args, kwargs, function = (*function.args, *args), function.keywords | kwargs, function.func
    return function, args, kwargs


def split_factory(factory: Callable[..., object], args: tuple[Any, ...]) -> ConstructorCall:
    """The class and constructor arguments in what was passed to `spawn`."""
    factory, args, kwargs = split_partial(factory, args)
    cls = typing.get_origin(factory) or factory
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise TypeError(
            f"expected a subclass of actors.Actor, or a functools.partial of one, not {factory!r}"
        )
    return cls, args, kwargs


def _is_message(handler: MethodHandler) -> bool:
    if is_generator(handler.function):
        return handler.stream
    return handler.blocking or is_async(handler.function)


def evaluate_annotation(annotation: Any, owner: type) -> Any:
    """Resolve an annotation from the body of a class."""
    return _evaluate(annotation, getattr(sys.modules.get(owner.__module__), "__dict__", {}), owner, True)


def _evaluate(annotation: Any, namespace: dict[str, Any], owner: type | None, for_json: bool) -> Any:
    if annotation is inspect.Parameter.empty:
        return Any
    names: dict[str, Any] = {owner.__name__: owner} if owner else {}
    if for_json:
        names |= names_for_type_checkers(namespace, set(re.findall(r"\w+", str(annotation))))
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, namespace, names)["value"]
    except (NameError, AttributeError, TypeError, SyntaxError):
        # The name is imported only for type checking, or is local to a function. Skip the check.
        note_unresolved_annotation(namespace)
        return Any


def _evaluated_signature(
    function: Callable[..., Any], owner: type | None, for_json: bool = False
) -> inspect.Signature:
    """The signature with its annotations resolved. For a method, pass its `owner` to drop `self`."""
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    evaluate = functools.partial(_evaluate, namespace=namespace, owner=owner, for_json=for_json)
    signature = signature_of(function)
    parameters = list(signature.parameters.values())
    if owner and parameters and parameters[0].kind is not inspect.Parameter.VAR_POSITIONAL:
        del parameters[0]
    return inspect.Signature(
        [parameter.replace(annotation=evaluate(parameter.annotation)) for parameter in parameters],
        return_annotation=evaluate(signature.return_annotation),
    )


def _item_type(container: Any) -> Any:
    origin = typing.get_origin(container)
    if hasattr(origin, "__aiter__") or (hasattr(origin, "__iter__") and not hasattr(origin, "dtype")):
        return next(iter(typing.get_args(container)), Any)
    return Any


def _without_exceptions(annotation: Any) -> Any:
    if typing.get_origin(annotation) not in (typing.Union, types.UnionType):
        return annotation
    members = [
        member
        for member in typing.get_args(annotation)
        if not (isinstance(member, type) and issubclass(member, BaseException))
    ]
    return functools.reduce(operator.or_, members) if members else Any
