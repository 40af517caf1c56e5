"""Registries: actors that tell other processes where an actor is, and that stop or kill it for them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from actors._base.addresses import Location
from actors._base.causes import Cause
from actors._base.errors import ActorNotFound, RemoteError
from actors._calls.actor import Actor
from actors._calls.decorators import idempotent
from actors._local.inspection import ProcessSnapshot, take_snapshot
from actors._local.readings import MetricsReading, read_metrics
from actors._local.records import ActorRecord, ActorSummary
from actors._values.remote_errors import own_error_in

if TYPE_CHECKING:
    from actors._remote.endpoint import Endpoint

REGISTRY_SERVICE = "registry"


class ActorRegistry(Actor, concurrency=1_000_000, grace=0):
    """Subclasses implement `find_record`. The concurrency is high because most calls are long waits."""

    def find_record(self, id: str) -> ActorRecord | None:
        raise NotImplementedError

    @idempotent
    async def locate(self, id: str, after: int) -> Location | Cause:
        return await self._record(id).locate(after)

    @idempotent
    async def latest_incarnation(self, id: str) -> int:
        return self._record(id).incarnation

    @idempotent
    async def wait_dead(self, id: str, incarnation: int | None) -> Cause:
        return await self._record(id).wait_dead(incarnation)

    @idempotent
    async def stop(self, id: str, wait: bool) -> None:
        await self._record(id).stop(wait)

    @idempotent
    async def kill(self, id: str, incarnation: int | None) -> Cause:
        return await self._record(id).kill(incarnation)

    def _record(self, id: str) -> ActorRecord:
        record = self.find_record(id)
        if record is None:
            raise ActorNotFound(f"actor {id} is unknown: it ended long ago, or belongs to another cluster")
        return record


class Registry(ActorRegistry):
    """The registry that every endpoint has, for the actors that its own process supervises."""

    def __init__(self, endpoint: "Endpoint") -> None:
        self._endpoint = endpoint

    def find_record(self, id: str) -> ActorRecord | None:
        return self._endpoint.actor_host.find_record(id)

    @idempotent
    async def locate(self, id: str, after: int) -> Location | Cause:
        found = await super().locate(id, after)
        return replace(found, address=self._endpoint.address) if isinstance(found, Location) else found

    @idempotent
    async def summarize(self) -> list[ActorSummary]:
        return [record.summarize() for record in self._endpoint.actor_host.records.values()]

    @idempotent
    async def measure(self, actor: tuple[str, str] | None) -> MetricsReading:
        return read_metrics(self._endpoint.actor_host, actor)

    @idempotent
    async def inspect(self, only: str | None) -> ProcessSnapshot:
        return take_snapshot(self._endpoint.actor_host, only)

    @idempotent
    async def count_unanswered(self, ids: list[str]) -> list[int]:
        """How many of this process's calls each of these actors has yet to answer."""
        return [self._endpoint.count_unanswered(id) for id in ids]


@contextmanager
def unwrap_actor_errors() -> Iterator[None]:
    """Around calls to our own services, raise an error such as `NameTaken` without its `RemoteError`."""
    try:
        yield
    except RemoteError as error:
        if (own := own_error_in(error)) is not None:
            raise own from own.__cause__
        raise
