"""A keyed class as its replica uses it: its state, and its methods wrapped so that each call is a turn."""

import inspect
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any, cast

import actors
from actors import EncodingError, wire
from actors.basics import dataclass
from runtime.client.keyed._classes import state_of
from runtime.client.session._session import ClusterSession
from runtime.services._directory import DirectoryService
from runtime.worker.keyed._call import Call
from runtime.worker.keyed._turn import StateAttribute


class _ClusterContext(wire.StoredContext):
    """A stored ref names the head, which may have been started at another address since."""

    def __init__(self, session: ClusterSession) -> None:
        super().__init__(session.endpoint)
        self._directory = wire.Service(session.head, DirectoryService.published_as)

    def restore(self, description: list[Any]) -> Any:
        found = wire.DESCRIPTION_CODEC.decode(description[0])
        if found.home is not None and found.home.name == self._directory.name:
            description = [wire.DESCRIPTION_CODEC.encode(replace(found, home=self._directory))]
        return super().restore(description)


class KeyedClass:
    def __init__(self, cls: type[actors.Actor], session: ClusterSession) -> None:
        self.cls = cls
        self.max_state_size = session.settings.max_state_size
        self.context = _ClusterContext(session)
        self.refs = wire.StoredCodec(actors.Actor, "a post", "receiver", self.context)
        self.own_interface = wire.ActorInterface(cls, with_private=True)
        self.has_lifespan = cls.lifespan is not actors.Actor.lifespan
        self._state = state_of(cls, self.context)
        self.has_state = self._state is not None
        self.usual_first_state = self.first_state()
        given = inspect.getattr_static(cls, "state", self)
        if not isinstance(given, StateAttribute):
            cast(Any, cls).state = StateAttribute(() if given is self else (given,))

    def first_state(self) -> bytes:
        """Make a new key's state. A default factory, such as `uuid4`, may give each key its own."""
        try:
            return b"" if self._state is None else self._state[1]()
        except TypeError as error:
            raise EncodingError(str(error)) from None

    def open_state(self, stored: bytes) -> wire.Document:
        if self._state is None:
            raise AttributeError(
                f"{self.cls.__name__} has no state; declare it in the class, as in `state: Cart`"
            )
        return wire.Document(self._state[0], stored)

    def check_size(self, state: bytes) -> None:
        if len(state) > self.max_state_size:
            raise EncodingError(
                f"it is {len(state):,} bytes, and the limit is {self.max_state_size:,}; spread it over more "
                "keys, or raise max_state_size",
                "state",
            )

    def timer_message(self, method: Any, instance: object) -> wire.CallerMethod:
        if not inspect.ismethod(method) or method.__self__ is not instance:
            raise TypeError(
                "a timer calls a method of its own actor, as in `set_timer(name, 60, self.expire)`, not "
                f"{method!r}"
            )
        message = self.own_interface.message(method.__name__)
        if message.stream:
            raise TypeError(f"{message.name} is a stream, which a timer cannot call")
        return message


@dataclass(frozen=True)
class KeyedMethod:
    """Stands in for a method's codec. The turn encodes the results itself, since it has to store them."""

    name: str
    """The name by which callers ask for it."""
    own: wire.CalleeMethod
    signature: inspect.Signature

    def for_mailbox(self) -> wire.CalleeMethod:
        handler = self.own.handler
        wrapper = replace(handler, function=self._stream if handler.stream else self._call, blocking=False)
        return replace(self.own, handler=wrapper, codec=self)

    def decode_arguments(self, data: bytes, context: wire.RefContext) -> tuple[Sequence[Any], dict[str, Any]]:
        return self.own.codec.decode_arguments(data, context)

    def encode_result(self, value: Any, context: wire.RefContext) -> bytes:
        return b"" if value is None else cast(bytes, value)

    def digest(self, args: Sequence[Any], kwargs: dict[str, Any], context: wire.RefContext) -> bytes:
        """Return what tells a repeat of a call from another call, however its arguments were spelled."""
        # Defaults are left out, since one may be unsendable, and another version may have added one.
        parameters, arguments = self.signature.parameters, self.signature.bind(*args, **kwargs).arguments
        given = {
            name: each for name, each in arguments.items() if not _is_same(each, parameters[name].default)
        }
        return bytes.fromhex(wire.digest_of_value(_ANY.encode([self.name, given], context)))

    async def _call(self, _: object, /, *args: Any, **kwargs: Any) -> bytes | None:
        call = cast(Call, wire.current_turn.get())
        if (results := call.earlier_results(args, kwargs)) is not None:
            return results[0] if results else None
        try:
            value = await self.own.handler.call(call.key.instance, args, kwargs)
        except Exception as error:
            if await call.may_raise(error):
                raise
            return None
        return await call.end_call(value)

    async def _stream(self, _: object, /, *args: Any, **kwargs: Any) -> AsyncGenerator[bytes, None]:
        call = cast(Call, wire.current_turn.get())
        if (results := call.earlier_results(args, kwargs)) is not None:
            for each in results:
                yield each
            return
        generator = self.own.handler.iterate(call.key.instance, args, kwargs)
        step = generator.asend(None)
        while True:
            try:
                item = await step
            except StopAsyncIteration:
                break
            except Exception as error:
                if await call.may_raise(error):
                    raise
                return
            try:
                yield call.record(item)
            except BaseException as interruption:
                # The generator may be inside its own cancel scopes, and only it can unwind those.
                step = generator.athrow(interruption)
            else:
                step = generator.asend(None)
        await call.end_stream()


def _is_same(value: Any, default: Any) -> bool:
    is_plain = isinstance(value, int | float | str | bytes) or (
        type(value) in (tuple, list, dict) and not value
    )
    return value is default or (is_plain and type(value) is type(default) and value == default)


_ANY = wire.ValueCodec(Any, "the arguments")
