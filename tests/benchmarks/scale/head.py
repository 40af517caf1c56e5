"""One real head with many simulated nodes and replicas: its cost while idle, and its time to recover.

The nodes share this process. Their links, heartbeats and timeouts are real, and they have no workers. Half of
the replicas are in one deployment, and the rest are in deployments of five.
"""

import os
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import trio

import actors
from actors.wire import Address, Endpoint, Location
from runtime.base._waiting import persistently
from runtime.client._deploy_options import make_spec
from runtime.client.code._capture import capture
from runtime.model._specs import Assignment, Exit
from runtime.model.serving._spec import UserConfig
from runtime.model.serving._versions import Deploy
from runtime.services._agent import AgentService
from runtime.services._serving import Configured, ControllerService, Health, ReplicaWatchService
from tests.benchmarks.scale.cast import Unit
from tests.benchmarks.scale.meter import check, cpu_seconds
from tests.benchmarks.scale.nodes import Node, without_collections
from tests.benchmarks.scale.trials import for_each
from tests.clusters import eventually, open_rig

_REPLICAS_PER_NODE = 5
_AT_ONCE = 20
_PATIENCE_SECONDS = 120


class NodeWithReplicas(Node):
    services = AgentService, ReplicaWatchService

    def __init__(self):
        super().__init__()
        self.beating.set()
        self.halted = []
        self.watched = set()
        """The replicas that the head has found healthy, and of which it now waits for news."""

    async def spawn_agent(self, supervisor, endpoint):
        return await supervisor.spawn(Agent, endpoint, self)

    async def halt(self, id, cause, epoch):
        self.halted.append(id)


class Agent(actors.Actor, concurrency=1000, grace=0):
    """Answers as a node does whose replicas are healthy and idle."""

    def __init__(self, endpoint: Endpoint, node: NodeWithReplicas):
        self._address = endpoint.address
        self._controller = ControllerService.at(endpoint, endpoint.address.witness)
        self._node = node

    @asynccontextmanager
    async def lifespan(self):
        async with actors.open_background() as nursery:
            nursery.start_soon(persistently, self._controller.wait_until_needed, self._address.id)
            yield

    async def launch(self, assignment: Assignment, epoch: int) -> Location | Exit:
        self._node.workers[assignment.worker] = None
        agent = self._address
        worker = Address(agent.url, assignment.worker, agent.node, agent)
        return Location(worker, assignment.incarnation, os.getpid(), agent.node, 1)

    async def wait_exit(self, id: str) -> Exit:
        await trio.sleep_forever()

    async def halt(self, id: str, cause: actors.Cause, epoch: int | None = None) -> None:
        await self._node.halt(id, cause, epoch)

    async def configure(self, id: str, config: UserConfig | None) -> Configured | None:
        return Configured(None, None)

    async def check(self, id: str, last: Health, waits: bool) -> Health | actors.Stalled | None:
        if waits:
            self._node.watched.add(id)
            await trio.sleep_forever()
        return Health()


async def describe(cluster):
    status = await cluster.status()
    replicas = {each.id: each.state for deployment in status.deployments for each in deployment.replicas}
    return (
        {node.id: node.state for node in status.nodes},
        {each.state for each in status.deployments},
        replicas,
    )


async def head(meter, count):
    capture(Unit)  # Reading its package would silence every node for seconds.
    nodes = {str(number): NodeWithReplicas() for number in range(count)}
    total = count * _REPLICAS_PER_NODE
    small = [_REPLICAS_PER_NODE] * (count // 2)
    sizes = [total - sum(small), *small]

    async def join(id):
        await nursery.start(nodes[id].run, rig, id)

    async def deploy(number):
        # `cluster.deploy` would also start a router, and these replicas take no calls.
        name, session = f"unit-{number}", cluster._session
        spec = await make_spec(session, (Unit, (), {}), {"replicas": sizes[number]}, name=name)
        check((await session.controller.deploy(Deploy(name, spec))).failure, None)

    async def wait_until_all_are_watched():
        await eventually(
            lambda: sum(len(node.watched) for node in nodes.values()) == total, _PATIENCE_SECONDS
        )

    with tempfile.TemporaryDirectory() as home, without_collections():
        async with open_rig(Path(home)) as rig, rig.connect() as cluster, trio.open_nursery() as nursery:
            empty = psutil.Process(rig.head.pid).memory_info().rss
            with meter.cpu("a node joins", count, "ms", "head"):
                await for_each(join, nodes, _AT_ONCE)
            with meter.cpu("deploy a replica", total, "ms", "head"):
                await for_each(deploy, range(len(sizes)), _AT_ONCE)
                await wait_until_all_are_watched()
            before = await describe(cluster)
            check(before[:2], (dict.fromkeys(nodes, "alive"), {"ready"}))
            check(list(before[2].values()), ["running"] * total)
            await meter.idle(row := "an idle replica, with its share of a node, each second", total, "head")
            meter.rows["all of them idle: % of the head's core"] = (
                meter.rows[f"{row}: head CPU, ms"] * total / 10
            )
            memory = psutil.Process(rig.head.pid).memory_info().rss
            meter.rows["a replica, with its share of a node: KB in the head"] = (
                (memory - empty) / total / 1000
            )
            meter.rows["all of them: MB in the head"] = memory / 1e6

            await rig.kill_head()
            began = trio.current_time()
            for node in nodes.values():
                node.watched.clear()
            await rig.start_head()
            await wait_until_all_are_watched()
            meter.rows["recover them all after SIGKILL: s"] = trio.current_time() - began
            meter.rows["recover a replica: head CPU, ms"] = cpu_seconds(rig.head.pid) / total * 1000
            check(await describe(cluster), before)
            check([id for node in nodes.values() for id in node.halted], [])
            check(sum(len(node.workers) for node in nodes.values()), total)
            await rig.kill_head()  # It would replace the replicas of the nodes that leave.
            nursery.cancel_scope.cancel()
