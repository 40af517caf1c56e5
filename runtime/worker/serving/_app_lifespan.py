"""The lifespan of a replica's ASGI app."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeAlias

import trio

import actors
from actors import wire
from runtime.model.serving._app_protocol import Event

logger = logging.getLogger("runtime.serve")

App: TypeAlias = Callable[..., Awaitable[None]]


class AppLifespan:
    def __init__(self, app: App, actor: wire.RunningActor) -> None:
        self._app = app
        self._actor = actor
        self._state: dict[str, Any] = {}
        self._to_app, self._events = trio.open_memory_channel[Event](2)
        self._changes = wire.ChangeNotifier()
        self._answers: list[str] = []
        self._ended = False

    @wire.from_any_loop
    @asynccontextmanager
    async def open(self, background: Callable[[], Awaitable[None]]) -> AsyncIterator[dict[str, Any]]:
        """Start the app, and give the state that it made. `background` runs on Trio beside the block."""
        async with actors.open_background() as nursery:
            nursery.start_soon(self._run)
            await self._announce("lifespan.startup")
            nursery.start_soon(background)
            yield self._state
            await self._announce("lifespan.shutdown")

    async def _announce(self, event: str) -> None:
        self._to_app.send_nowait({"type": event})
        await self._changes.wait_until(lambda: self._ended or f"{event}.complete" in self._answers)

    async def _run(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0", "spec_version": "2.0"}, "state": self._state}
        on_trio = partial(wire.on_trio, self._actor.actor_host)
        receive, send = partial(on_trio, self._events.receive), partial(on_trio, self._send)
        try:
            await self._actor.call_own(self._app, scope, receive, send)
        except Exception as error:
            if self._answers and self._answers[-1].endswith(".failed"):
                # Starlette reports a lifespan that we have cancelled as one that failed.
                await trio.lowlevel.checkpoint_if_cancelled()
            if self._answers or self._actor.explain(error) is not error:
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
