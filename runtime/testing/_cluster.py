"""`open_simulated_cluster`, and the faults that a test can cause in one."""

import logging
import math
import random
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import trio
import trio.testing

import actors
from actors import wire
from runtime.base._checks import check_count
from runtime.base._resources import check_resources
from runtime.base._settings import Settings, to_seconds
from runtime.client._cluster import Cluster
from runtime.client.serving._handles import Handle
from runtime.client.serving._shards import shard_owners
from runtime.client.session._session import ClusterSession
from runtime.model._specs import split_worker_id
from runtime.model.keyed._keys import encode_key, shard_of
from runtime.testing._daemons import HEAD, Daemons
from runtime.testing._machines import Process
from runtime.testing._ticks import Ticks, cluster_nurseries
from runtime.testing._world import open_world

logger = logging.getLogger("runtime.testing")

_CLIENT = "client"
_RESOURCES = {"CPU": 8.0, "memory": 32.0 * 1024**3}
_LATENCY_SECONDS = 0.001
_PATIENCE_HEARTBEATS = 10


class SimulatedCluster(Cluster):
    """A `Cluster` whose machines can be killed, paused and partitioned. `open_simulated_cluster` gives one.

    The machines are the `nodes` and "head", which also has the key store. The test itself is "client".
    A fault that is given no machine strikes a healthy node that the seed picks, and returns its name.

        node = cluster.kill()
        await trio.sleep(60)
        cluster.restart(node)
    """

    def __init__(self, session: ClusterSession, daemons: Daemons, ticks: Ticks, seed: int) -> None:
        super().__init__(session)
        self._daemons = daemons
        self._world = daemons.world
        self._ticks = ticks
        self._random = random.Random(f"faults {seed}")
        self._paused: dict[str, list[Process]] = {}
        self._severed: dict[str, list[frozenset[str]]] = {}

    @property
    def nodes(self) -> list[str]:
        """The names of the nodes, living or not: "node0", "node1" and so on."""
        return list(self._daemons.nodes)

    async def node_of(self, ref: actors.Actor) -> str:
        """Return the name of the node that runs an actor, or that owns a key of a keyed deployment.

        cluster.kill(await cluster.node_of(runtime.with_key(rooms, "lobby")))
        """
        target = wire.target_of(ref)
        if not isinstance(target, Handle):
            info = await actors.info(ref)
            found = [each for each in self._world.processes if each.worker == f"{info.id}.{info.incarnation}"]
        else:
            table = await self._session.controller.watch(target.label, None)
            if table is not None and (target.key is None or not table.keyed):
                raise TypeError(
                    "node_of() needs a ref to one actor, or runtime.with_key of a keyed deployment"
                )
            owner = shard_owners(table)[shard_of(encode_key(target.key))] if target.key else None
            found = [
                each for each in self._world.processes if each.worker and _actor_of(each.worker) == owner
            ]
        if not found:
            raise actors.ActorNotFound(f"{target.label} is not running on any node of this cluster")
        return found[-1].machine

    def kill(self, machine: str | None = None) -> str:
        """End every process of a machine as SIGKILL would. It stays down until `restart`."""
        machine = self._strike("killing", machine)
        self._paused.pop(machine, None)
        for process in self._world.living(machine):
            process.kill()
        return machine

    def restart(self, machine: str) -> None:
        """Start a machine again, after killing it if it is running. The head keeps what it had stored."""
        if self._world.living(self._known(machine)):
            self.kill(machine)
        self._strike("starting", machine)
        if machine == HEAD:
            self._daemons.start_head()
        else:
            self._daemons.start_node(machine)

    def pause(self, machine: str | None = None) -> str:
        """Freeze a machine as SIGSTOP would, until `resume`. Its connections stay open and silent."""
        machine = self._strike("pausing", machine)
        if machine not in self._paused:
            self._paused[machine] = self._world.living(machine)
            for process in self._paused[machine]:
                process.pause()
        return machine

    def resume(self, machine: str) -> None:
        """Let a paused machine run again."""
        for process in self._paused.pop(self._strike("resuming", self._known(machine)), ()):
            process.resume()

    def partition(self, machine: str | None = None, *others: str) -> str:
        """Silently discard all that passes between a machine and `others`, or all the rest, until `heal`.

        cluster.partition("node0", "head")  # The client and the other nodes can still reach it.
        """
        everyone = [HEAD, *self.nodes, _CLIENT]
        far_side = [self._known(each, _CLIENT) for each in others] or everyone
        machine = self._strike("partitioning", machine, _CLIENT)
        self._severed.setdefault(machine, []).extend(self._world.links.sever([machine], far_side))
        return machine

    def heal(self) -> None:
        """End every partition."""
        for machine in list(self._severed):
            self._rejoin(machine)

    @asynccontextmanager
    async def random_faults(self, *, interval: float = 1.0) -> AsyncIterator[list[str]]:
        """Kill, pause and partition nodes during the block, one at a time, as the seed decides.

        Each fault lasts up to twice `node_timeout`, and the next comes about `interval` seconds later. The
        last is repaired when the block ends. The list that this yields describes the faults so far.

            async with cluster.random_faults():
                await place_orders(cluster)
        """
        interval, faults = to_seconds("interval", interval), list[str]()
        async with actors.open_background() as nursery:
            nursery.start_soon(self._keep_striking, interval, faults)
            yield faults

    async def _keep_striking(self, interval: float, faults: list[str]) -> None:
        kinds = {
            "kill": (self.kill, self.restart),
            "pause": (self.pause, self.resume),
            "partition": (self.partition, self._rejoin),
        }
        while True:
            await trio.sleep(self._random.uniform(0, 2 * interval))
            if not self._healthy_nodes():
                continue
            strike, repair = kinds[kind := self._random.choice(list(kinds))]
            seconds = 2 * self._daemons.settings.node_timeout * self._random.random() ** 2
            faults.append(f"{kind} {(node := strike())} for {seconds:.3f} s")
            try:
                await trio.sleep(seconds)
            finally:
                repair(node)

    def _repair(self) -> None:
        """Let the block's actors stop as they would in a real cluster, without waiting for any timeout."""
        self.heal()
        for machine in list(self._paused):
            self.resume(machine)
        if not self._daemons.head.alive:
            self.restart(HEAD)

    def _rejoin(self, machine: str) -> None:
        self._world.links.heal(self._severed.pop(self._strike("reconnecting", machine, _CLIENT), []))

    def _healthy_nodes(self) -> list[str]:
        troubled = {*self._paused, *self._severed}
        return [name for name, agent in self._daemons.nodes.items() if agent.alive and name not in troubled]

    def _known(self, machine: str, *also: str) -> str:
        if machine not in (names := [*self.nodes, HEAD, *also]):
            raise ValueError(f"expected one of the machines {', '.join(names)}, and not {machine!r}")
        return machine

    def _strike(self, action: str, machine: str | None, *also: str) -> str:
        if self._session.endpoint.closed:
            raise RuntimeError("this simulated cluster's block has ended")
        if machine is None and not self._healthy_nodes():
            raise ValueError(
                "every node is already down, paused or partitioned; name one, or repair one first"
            )
        machine = (
            self._random.choice(self._healthy_nodes()) if machine is None else self._known(machine, *also)
        )
        logger.info("%s %s at %.3f s", action, machine, trio.current_time())
        # The cluster finds out about a fault by counting ticks.
        settings = self._daemons.settings
        self._ticks.stir(max(settings.node_timeout, settings.unreachable_timeout, settings.lease_timeout))
        return machine


def _actor_of(worker: str) -> str:
    return split_worker_id(worker)[0]


@wire.from_any_loop
@asynccontextmanager
async def open_simulated_cluster(
    nodes: int = 2,
    seed: int = 0,
    *,
    resources: Mapping[str, float | str] | None = None,
    settings: Settings | None = None,
) -> AsyncIterator[SimulatedCluster]:
    """Run a head and some nodes in this process, with no sockets, on whatever clock Trio has.

    Each node offers 8 CPUs, 32 GiB and `resources`. On a mock clock, the same `seed` gives the same run.
    Classes and functions may be defined anywhere, even inside the test.

        async with runtime.testing.open_simulated_cluster(nodes=2, seed=0) as cluster:
            rooms = await cluster.deploy(Room, replicas=2)
            cluster.kill()
    """
    check_count("nodes", nodes, 1)
    check_count("seed", seed, 0)
    offered = check_resources({**_RESOURCES, **check_resources(resources)})
    # Those two would change the logging and the tracing of the test's whole process.
    settings = replace(settings or Settings(), json_logs=False, tracing=False)
    ticks, crashes = Ticks(_PATIENCE_HEARTBEATS * max(1, settings.heartbeat_interval)), list[Exception]()
    outer = set((task := trio.lowlevel.current_task()).child_nurseries)
    with TemporaryDirectory(prefix="trio-actors-simulation-") as folder, _letting_time_pass() as latency:
        async with open_world(seed, lambda process, error: crashes.append(error), ticks) as world:
            world.links.default_delay = latency
            daemons = Daemons(world, settings, Path(folder))
            await daemons.head_started.wait()
            for number in range(nodes):
                daemons.add_node(f"node{number}", offered.get("CPU", 0), **offered)
            await daemons.changes.wait_until(lambda: daemons.joins >= nodes)
            async with daemons.connect(Process(world, _CLIENT)) as connected:
                cluster_nurseries.update(set(task.child_nurseries) - outer)
                cluster = SimulatedCluster(connected._session, daemons, ticks, seed)
                try:
                    yield cluster
                finally:
                    cluster._repair()
            await daemons.stop()
    if crashes:
        raise RuntimeError("one of the simulated cluster's own processes crashed") from crashes[0]


@contextmanager
def _letting_time_pass() -> Iterator[float]:
    """Yield how long a message takes. A clock that only the test moves must still end short pauses."""
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, trio.testing.MockClock) or clock.rate or clock.autojump_threshold < math.inf:
        yield _LATENCY_SECONDS
        return
    clock.autojump_threshold = 0
    try:
        yield 0  # So `wait_all_tasks_blocked`, which comes before a jump, also waits for messages.
    finally:
        clock.autojump_threshold = math.inf


wire.set_public_module("runtime.testing", [SimulatedCluster, open_simulated_cluster])
