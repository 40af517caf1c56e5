"""Real routers and replicas on the in-memory network, with a controller that the test directs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import trio

import actors
from actors.testing import open_network
from actors.wire import (
    ChangeNotifier,
    RunningActor,
    Service,
    current_actor_host,
    interface_of,
    make_ref,
    use_actor_host,
)
from runtime.client.serving._handles import Routers
from runtime.model.serving._spec import Member, Table
from runtime.services._serving import ControllerService, ReplicaService
from runtime.worker.serving._replica import Replica


class Model(actors.Actor):
    """Notes each start of a request as (replica, tag)."""

    def __init__(self, stage, name):
        self.stage, self.name = stage, name

    async def work(self, tag: str = "", seconds: float = 0) -> str:
        self.stage.starts.append((self.name, tag))
        await trio.sleep(seconds)
        return self.name

    @actors.idempotent
    async def safe(self, tag: str = "", seconds: float = 0) -> str:
        return await self.work(tag, seconds)

    @actors.idempotent
    @actors.batched(max_size=8)
    async def batch(self, tags: list[str]) -> list[str]:
        self.stage.starts += [(self.name, tag) for tag in tags]
        if "poison" in tags:
            self.stage.kill(self.name)
        await trio.sleep(1)
        return tags

    @actors.idempotent
    @actors.stream
    async def count(self, first_after: float) -> AsyncIterator[int]:
        self.stage.starts.append((self.name, "count"))
        await trio.sleep(first_after)
        for number in range(3):
            yield number
            await trio.sleep(1)

    async def relay(self, other: "Model", seconds: float) -> str:
        return await other.work("relayed", seconds)


class _Worker(actors.Actor):
    def __init__(self, actor, construct):
        self.actor, self.construct = actor, construct

    @asynccontextmanager
    async def lifespan(self):
        async with actors.open_background() as nursery:
            nursery.start_soon(self.actor.run, self.construct, (started := trio.Event()).set)
            await started.wait()
            yield


class _Controller(actors.Actor, concurrency=1000, grace=0):
    def __init__(self, stage):
        self.stage = stage

    async def watch(self, name: str, seen: str | None) -> Table | None:
        await self.stage.changes.wait_until(lambda: not self.stage.table or self.stage.table.stamp != seen)
        return self.stage.table

    async def report_queue(self, name: str, router: str, queued: int) -> None:
        self.stage.queue_reports.append(queued)


class Stage:
    def __init__(self, network, nursery, head, max_ongoing, max_queued, concurrency, elastic):
        self.network, self.head = network, head
        self._elastic = elastic
        self.starts, self.queue_reports = [], []
        self.hosts, self.running_actors, self.members = {}, {}, {}
        self.table = Table("", [], max_queued, concurrency)
        self.changes = ChangeNotifier()
        self._nursery, self._max_ongoing, self._concurrency = nursery, max_ongoing, concurrency

    async def add(self, name, *, listed=True, node=None, version="", place=None, cls=Model):
        self.hosts[name] = host = await self.network.add_host(name)
        actor = self.running_actors[name] = RunningActor(
            host.endpoint.actor_host,
            interface_of(cls),
            id=name,
            label=name,
            ref=None,
            ancestors=(),
            concurrency=self._concurrency,
            max_ongoing=self._max_ongoing,
            elastic=self._elastic,
            grace=30,
        )
        with use_actor_host(host.endpoint.actor_host):
            await host.supervisor.spawn(_Worker, actor, partial(cls, self, name))
            host.endpoint.publish(
                ReplicaService.published_as, await host.supervisor.spawn(Replica, actor, host.endpoint, 30)
            )
        location = replace(actor.location(1), address=host.endpoint.address, node=node or name)
        self.members[name] = Member(name, name, location, self._max_ongoing, self._elastic, version, place)
        if listed:
            self.list(*(member.id for member in self.table.members), name)

    def list(self, *names):
        """The controller never notices a death by itself, so whatever routers do, they do alone."""
        self.table = replace(
            self.table, stamp=current_actor_host().new_id(), members=[self.members[name] for name in names]
        )
        self.changes.notify()

    def kill(self, name):
        self.network.kill(self.hosts[name])

    def handle(self, endpoint=None, cls=Model):
        endpoint = endpoint or self.network.endpoint
        routers = Routers(endpoint, Service(self.head.endpoint.address, ControllerService.published_as))
        with use_actor_host(endpoint.actor_host):
            self._nursery.start_soon(routers.run)
        return make_ref(cls, routers.target("model"))

    async def warm_handle(self, endpoint=None):
        """One whose router has heard from every replica."""
        handle = self.handle(endpoint)
        await handle.work()
        await trio.sleep(0.01)
        self.starts.clear()
        return handle


@asynccontextmanager
async def open_stage(replicas, *, max_ongoing=8, max_queued=100, concurrency=1, elastic=False):
    async with open_network() as network, actors.open_background() as nursery:
        head = await network.add_host("head")
        stage = Stage(network, nursery, head, max_ongoing, max_queued, concurrency, elastic)
        with use_actor_host(head.endpoint.actor_host):
            head.endpoint.publish(
                ControllerService.published_as, await head.supervisor.spawn(_Controller, stage)
            )
        for name in replicas:
            await stage.add(name)
        yield stage


async def gather(*calls, spacing=0.0):
    """The result or our error of each call, started in order."""
    results = [None] * len(calls)

    async def run(index, call):
        try:
            results[index] = await call()
        except actors.ActorError as error:
            results[index] = error

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
            await trio.sleep(spacing)
    return results
