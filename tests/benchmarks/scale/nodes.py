"""Simulated nodes around one real head. Their links and heartbeats are real, and their workers are not."""

import gc
import os
import random
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil
import trio

import actors
from actors.wire import ActorHost, Address, Location, open_endpoint, use_actor_host
from runtime.base._settings import limits_of
from runtime.client.code._capture import capture
from runtime.model._specs import Assignment, Exit, NodeInfo
from runtime.node._head_client import HeadClient
from runtime.services._agent import AgentService
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._membership import MembershipService
from runtime.services._worker import NodeConfig
from tests.benchmarks.scale.cast import Unit
from tests.benchmarks.scale.meter import check
from tests.benchmarks.scale.trials import for_each
from tests.clusters import open_rig

_AT_ONCE = 50
_STATUSES = 5


class Node:
    """What a `HeadClient` asks of its agent, without the cost of a call."""

    services = (AgentService,)

    def __init__(self):
        self.workers = {}
        self.beats = []
        self.beating = trio.Event()
        """Only in the idle spell, or the other figures would count the heartbeats that came meanwhile."""
        self.leaving = trio.Event()
        self._epoch = 0

    async def follow(self, epoch):
        self._epoch = max(self._epoch, epoch)
        return self._epoch

    async def list_workers(self):
        if not self.beating.is_set():
            await self.beating.wait()
            await trio.sleep(random.random())  # So that the nodes are out of step with each other.
        self.beats.append(trio.current_time())
        return list(self.workers)

    async def spawn_agent(self, supervisor, endpoint):
        return await supervisor.spawn(Agent, endpoint.address, self.workers)

    async def run(self, rig, id, task_status):
        head = Address(rig.url)
        with use_actor_host(ActorHost(node=id, limits=limits_of(rig.settings))):
            async with (
                open_endpoint(rig.token, id=id, witness=head) as endpoint,
                actors.open_supervisor() as supervisor,
            ):
                address = endpoint.address
                await ClusterInfoService.at(endpoint, head).introduce(None)
                agent = await self.spawn_agent(supervisor, endpoint)
                for service in self.services:
                    endpoint.publish(service.published_as, agent)
                facts = NodeConfig(rig.token, "127.0.0.1", address, head, "", rig.settings)
                info = NodeInfo(address, os.getpid(), {"CPU": 1}, "", False)
                await supervisor.spawn(HeadClient, endpoint, facts, info, self, trio.Event())
                task_status.started()
                await self.leaving.wait()
                await MembershipService.at(endpoint, head).leave(id)


class Agent(actors.Actor, concurrency=1000, grace=0):
    """Reports each worker as running, for as long as its node is."""

    def __init__(self, address: Address, workers: dict):
        self._address = address
        self._workers = workers

    async def launch(self, assignment: Assignment, epoch: int) -> Location | Exit:
        self._workers[assignment.worker] = assignment
        return Location(self._address, assignment.incarnation, os.getpid(), self._address.node, 1)

    async def wait_exit(self, id: str) -> Exit:
        await trio.sleep_forever()


@contextmanager
def without_collections():
    """With a thousand nodes in one process, they would leave it too little time for their heartbeats."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


async def nodes(meter, count):
    capture(Unit)  # Reading its package would silence every node for seconds.
    members = {str(number): Node() for number in range(count)}

    def set_beating(beating):
        for node in members.values():
            if beating:
                node.beating.set()
            else:
                node.beating = trio.Event()

    async def join(id):
        await nursery.start(members[id].run, rig, id)

    async def place(_):
        ref = await cluster.spawn(Unit, resources={"CPU": 1})
        return (await actors.info(ref)).node, ref

    async def leave(id):
        members[id].leaving.set()
        check(await actors.wait_dead(placed[id], 1), actors.NodeLost(id))

    with tempfile.TemporaryDirectory() as home, without_collections():
        async with (
            open_rig(Path(home), **meter.patient_settings) as rig,
            rig.connect() as cluster,
            trio.open_nursery() as nursery,
        ):
            head = psutil.Process(rig.head.pid)
            before = head.memory_info().rss
            with meter.cpu("one joins", count, "ms", "head"):
                await for_each(join, members, _AT_ONCE)
            await cluster._session.ship(Unit, (), {})
            with meter.cpu("place an actor", count, "ms", "head"):
                placed = dict(await for_each(place, range(count), _AT_ONCE))
            check(placed.keys(), members.keys())
            meter.rows["one with an actor: KB in the head"] = (head.memory_info().rss - before) / count / 1000
            set_beating(True)
            await trio.sleep(meter.repeats(3000) / 1000)  # A first heartbeat also asks about strays.
            began = trio.current_time()
            await meter.idle("an idle one, each second", count, "head")
            beats = sum(time > began for node in members.values() for time in node.beats)
            rate = beats / (trio.current_time() - began)
            meter.rows["an idle one, each second: heartbeats answered"] = rate / count
            await cluster.status()
            set_beating(False)
            ended = trio.current_time()
            meter.rows["the longest gap between one's heartbeats: s"] = max(
                later - earlier
                for node in members.values()
                for earlier, later in pairwise([began, *(each for each in node.beats if each > began), ended])
            )
            with meter.cpu("one's share of a status", _STATUSES * count, "µs", "head"):
                for _ in range(_STATUSES):
                    check([node.state for node in (await cluster.status()).nodes], ["alive"] * count)
            with meter.cpu("one leaves, and its actor dies", count, "ms", "head"):
                await for_each(leave, members, _AT_ONCE)
