"""In a replica: running the user's ASGI app, on its actor's loop."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgpack
import trio

import actors
from actors import wire
from runtime.model.serving._app_protocol import Event, Opening
from runtime.model.serving._decorators import app_method
from runtime.model.serving._request import enter_request, leave_request, unpack_request
from runtime.worker.serving._app_checks import check_app
from runtime.worker.serving._app_lifespan import App, AppLifespan
from runtime.worker.serving._http_cycle import HttpCycle
from runtime.worker.serving._refusals import watch_django
from runtime.worker.serving._socket_cycle import SocketCycle

_APP_ATTRIBUTE = "__runtime_app__"
_ABANDONED_AFTER_SECONDS = 0.25
"""A request that waited this long for its turn, and whose client left meanwhile, does not run."""
_MOST_SECONDS_TO_CLOSE = 5.0
_LOOK_SECONDS = 0.05


def app_as_method(interface: wire.ActorInterface) -> wire.CalleeMethod:
    handler = wire.MethodHandler(_serve, stream=True)
    return wire.CalleeMethod(f"{interface.cls.__name__}'s app", handler, _Codec(), duplex=True)


def with_app(construct: Callable[[], actors.Actor]) -> actors.Actor:
    """Construct the actor. If it has an ASGI app, run the app's lifespan inside the actor's."""
    instance = construct()
    if (name := app_method(wire.interface_of(type(instance)))) is None:
        return instance
    own_lifespan = instance.lifespan

    @asynccontextmanager
    async def lifespan() -> AsyncIterator[None]:
        async with own_lifespan():
            app, actor = getattr(instance, name)(), wire.running_actor_of(instance)
            assert actor is not None
            check_app(app, actor, name)
            watch_django()
            vars(instance)[_APP_ATTRIBUTE] = hosted = _HostedApp(app, actor)
            async with AppLifespan(app, actor).open(hosted.close_sockets_at_stop) as hosted.state:
                yield

    vars(instance)["lifespan"] = lifespan
    return instance


class _HostedApp:
    def __init__(self, app: App, actor: wire.RunningActor) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        self._actor = actor
        self._sockets: set[SocketCycle] = set()

    async def serve(self, duplex: wire.Duplex, opening: Opening, body: bytes) -> None:
        scope, more_body, seconds = opening
        if duplex.input_ended and duplex.seconds_queued > _ABANDONED_AFTER_SECONDS:
            return
        scope["state"] = dict(self.state)
        if scope["type"] == "http":
            scope["asgi"] = {"version": "3.0", "spec_version": "2.3"}
            await self._run(scope, HttpCycle(duplex, scope, body, more_body, seconds))
            return
        scope["asgi"] = {"version": "3.0", "spec_version": "2.4"}
        scope["subprotocols"] = list(scope["subprotocols"])
        self._sockets.add(socket := SocketCycle(duplex, seconds))
        try:
            await self._run(scope, socket)
        finally:
            self._sockets.remove(socket)

    async def close_sockets_at_stop(self) -> None:
        """Let busy sockets run through most of a drain, and leave time for their handlers' clean-up."""
        grace = await self._actor.wait_until_stopping()
        began, spare = trio.current_time(), min(grace / 4, _MOST_SECONDS_TO_CLOSE)
        while True:
            is_late = trio.current_time() - began >= grace - spare
            for socket in self._sockets:
                if is_late or socket.is_quiet(began):
                    socket.dismiss(spare / 2)
            await trio.sleep(_LOOK_SECONDS)

    async def _run(self, scope: Event, cycle: HttpCycle | SocketCycle) -> None:
        call, loop = partial(self._app, scope, cycle.receive, cycle.send), self._actor.asyncio
        try:
            await (call() if loop is None else loop.run(call))
        except Exception as error:
            cycle.end(error)
        else:
            cycle.end(None)
            # A task that is left as it was found can take the next request.
            cycle.refusal.close()
            leave_request()


class _Codec:
    def decode_arguments(self, data: bytes, context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        id, headers, body, fields = unpack_request(data)
        opening = Opening(*fields)
        client = opening.scope["client"]
        enter_request(id, headers, client and client[0])
        opening.scope["headers"] = list(headers)
        return (opening, body), {}

    def encode_result(self, value: Any, context: object) -> bytes:
        packed: bytes = msgpack.packb(value)
        return packed


async def _serve(instance: actors.Actor, duplex: wire.Duplex, opening: Opening, body: bytes) -> None:
    await vars(instance)[_APP_ATTRIBUTE].serve(duplex, opening, body)
