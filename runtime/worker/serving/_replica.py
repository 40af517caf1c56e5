"""The actor in each replica's process that answers routers' probes and the controller's health checks."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from actors.wire import Endpoint, RunningActor
from runtime.client.serving._model_cache import Models, models_of
from runtime.model.serving._spec import UserConfig
from runtime.services._serving import Configured, Health, HeldModels, ReplicaService
from runtime.worker.serving._checks import HealthChecks
from runtime.worker.serving._configuration import Configuration
from runtime.worker.serving._stalls import StallWatch

_LONGEST_WAIT_SECONDS = 0.25


class Replica(ReplicaService, concurrency=65536, grace=0):
    """Requests go straight to the user's actor. This one shares its loop, but not its concurrency limit."""

    def __init__(self, actor: RunningActor, endpoint: Endpoint, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._actor = actor
        self._configuration = Configuration(actor, endpoint)
        self._stalls = StallWatch(actor)
        actor.mailbox.keys_name_models = bool(Models(actor.interface.cls).capacity)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._actor.actor_host.on_stall = self._stalls.note
        async with actors.open_background() as nursery:
            self._checks = HealthChecks(self._actor, self._stalls, self._stall_timeout, nursery)
            nursery.start_soon(self._stalls.end_when_useless)
            yield

    async def probe(self, wait_for_room: bool) -> int | actors.Cause:
        actor, mailbox = self._actor, self._actor.mailbox
        if wait_for_room:
            mailbox.callers_kept_out += 1
            try:
                with trio.move_on_after(_LONGEST_WAIT_SECONDS):
                    await mailbox.answers.wait_until(lambda: mailbox.load < actor.max_ongoing)
            finally:
                mailbox.callers_kept_out -= 1
        return (actor.cause or actors.Killed()) if mailbox.refusing else mailbox.load

    async def watch_models(self, seen: int | None) -> HeldModels | None:
        if self._actor.mailbox.refusing or not (models := models_of(self._actor.mailbox.instance)).capacity:
            return None
        await models.changes.wait_until(lambda: models.stamp != seen)
        return models.describe()

    async def check(self, last: Health, waits: bool) -> Health | actors.Stalled:
        return await (self._checks.wait_for_news if waits else self._checks.check)(last)

    async def configure(self, config: UserConfig | None) -> Configured:
        return await self._configuration.change(config)
