"""In a replica: running the user's ASGI app, on its actor's loop."""

import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import msgpack
import trio

import actors
from actors import wire
from runtime.model.serving._decorators import app_method
from runtime.model.serving._request import enter_request, unpack_request

logger = logging.getLogger("runtime.serve")

Event: TypeAlias = dict[str, Any]
App: TypeAlias = Callable[..., Awaitable[None]]

_APP_ATTRIBUTE = "__runtime_app__"


def app_as_method(interface: wire.ActorInterface) -> wire.CalleeMethod:
    """Return a stream method that yields a reply in parts: (head or None, some body, whether it is last)."""
    handler = wire.MethodHandler(_answer, stream=True)
    return wire.CalleeMethod(f"{interface.cls.__name__}'s app", handler, _Codec())


def with_app(construct: Callable[[], actors.Actor]) -> actors.Actor:
    """Construct the actor. If it has an ASGI app, run the app's lifespan inside the actor's."""
    instance = construct()
    if (name := app_method(wire.interface_of(type(instance)))) is None:
        return instance
    own_lifespan = instance.lifespan

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with own_lifespan():
            app = getattr(instance, name)()
            if not callable(app):
                raise TypeError(f"{type(instance).__name__}.{name} must return an ASGI app, not {app!r}")
            if (actor := wire.running_actor_of(instance)) is not None and actor.asyncio is not None:
                app = partial(_call_on_asyncio, actor, app)
            async with _Lifespan(app).open() as state:
                vars(instance)[_APP_ATTRIBUTE] = app, state
                yield

    vars(instance)["lifespan"] = lifespan
    return instance


async def _call_on_asyncio(actor: wire.RunningActor, app: App, scope: Event, receive: App, send: App) -> None:
    on_trio = partial(wire.on_trio, actor.actor_host)
    await actor.call_own(app, scope, partial(on_trio, receive), partial(on_trio, send))


class _Lifespan:
    def __init__(self, app: App) -> None:
        self._app = app
        self._state: dict[str, Any] = {}
        self._to_app, self._events = trio.open_memory_channel[Event](2)
        self._changes = wire.ChangeNotifier()
        self._answers: list[str] = []
        self._ended = False

    @wire.from_any_loop
    @asynccontextmanager
    async def open(self) -> AsyncIterator[dict[str, Any]]:
        async with actors.open_background() as nursery:
            nursery.start_soon(self._run)
            await self._announce("lifespan.startup")
            yield self._state
            await self._announce("lifespan.shutdown")

    async def _announce(self, event: str) -> None:
        self._to_app.send_nowait({"type": event})
        await self._changes.wait_until(lambda: self._ended or f"{event}.complete" in self._answers)

    async def _run(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": self._state}
        try:
            await self._app(scope, self._events.receive, self._send)
        except Exception as error:
            if self._answers:
                raise
            # By ASGI's rules, this is how an app says that it has no lifespan.
            logger.info("the ASGI app is served without a lifespan, on which it raised %r", error)
        self._ended = True
        self._changes.notify()

    async def _send(self, event: Event) -> None:
        kind = event["type"]
        if not kind.startswith("lifespan."):
            raise RuntimeError(f"{kind} is not an event of the lifespan")
        self._answers.append(kind)
        if kind.endswith(".failed"):
            raise RuntimeError(f"the ASGI app reported {kind}: {event.get('message', '')}")
        self._changes.notify()


class _Codec:
    def decode_arguments(self, data: bytes, context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        id, headers, body, scope = unpack_request(data)
        enter_request(id, headers)
        scope.update(type="http", asgi={"version": "3.0", "spec_version": "2.4"}, headers=list(headers))
        return (scope, body), {}

    def encode_result(self, value: Any, context: object) -> bytes:
        packed: bytes = msgpack.packb(value)
        return packed


async def _answer(instance: actors.Actor, scope: Event, body: bytes) -> AsyncIterator[object]:
    app, state = vars(instance)[_APP_ATTRIBUTE]
    cycle = _RequestCycle(scope["method"], body)
    async with wire.open_nursery() as nursery:
        nursery.start_soon(cycle.run, app, scope | {"state": dict(state)})
        while (part := await cycle.next_part()) is not None:
            yield part
    cycle.check_outcome()


class _RequestCycle:
    """One request to the app. The status and headers go with the first chunk, to save a message."""

    def __init__(self, method: str, body: bytes) -> None:
        self._method = method
        self._body: bytes | None = body
        self._head: tuple[int, list[tuple[bytes, bytes]]] | None = None
        self._chunks: list[bytes] = []
        self._parts_wanted = 0
        self._bytes_due = math.inf
        self._started = self._complete = self._returned = False
        self._error: Exception | None = None
        self._changes = wire.ChangeNotifier()

    async def run(self, app: App, scope: Event) -> None:
        try:
            await app(scope, self._receive, self._send)
        except Exception as error:
            # Raise it only after the reply is sent, as frameworks send their error page and then raise.
            self._error = error
        self._returned = True
        self._changes.notify()

    async def next_part(self) -> object:
        self._parts_wanted += 1
        self._changes.notify()
        await self._changes.wait_until(lambda: self._chunks or self._returned)
        if not self._chunks:
            return None
        part = self._head, b"".join(self._chunks), self._complete
        self._head, self._chunks = None, []
        return part

    def check_outcome(self) -> None:
        if self._error is not None:
            raise self._error
        if not self._complete:
            raise RuntimeError("the ASGI app returned without completing its response")

    async def _receive(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._body is not None:
            body, self._body = self._body, None
            return {"type": "http.request", "body": body, "more_body": False}
        # If the client disconnects before the reply is complete, the app is cancelled instead.
        await self._changes.wait_until(lambda: self._complete)
        return {"type": "http.disconnect"}

    async def _send(self, event: Event) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        expected = "http.response.body" if self._started else "http.response.start"
        if event["type"] != expected:
            raise RuntimeError(f"expected {expected}, not {event['type']}")
        if not self._started:
            self._start(int(event["status"]), event.get("headers", ()))
            return
        chunk = b"" if self._method == "HEAD" else bytes(event.get("body", b""))
        if len(chunk) > self._bytes_due:
            raise RuntimeError("the body is longer than its Content-Length, or the response is complete")
        if self._complete:
            return
        self._chunks.append(chunk)
        # A client may disconnect once it has Content-Length bytes, and that must not cancel the app.
        self._bytes_due = self._bytes_due - len(chunk) if event.get("more_body") else 0
        self._complete = self._bytes_due == 0
        self._changes.notify()
        if not self._complete:
            # Backpressure: wait until the stream has sent this chunk and asks for the next.
            wanted = self._parts_wanted
            await self._changes.wait_until(lambda: not self._chunks and self._parts_wanted > wanted)

    def _start(self, status: int, given: Iterable[tuple[bytes, bytes]]) -> None:
        headers = [(bytes(name).lower(), bytes(value)) for name, value in given]
        if self._method == "HEAD" or status in (204, 304):
            self._bytes_due = 0
        elif (length := dict(headers).get(b"content-length")) is not None:
            self._bytes_due = int(length)
        self._head, self._started = (status, headers), True
