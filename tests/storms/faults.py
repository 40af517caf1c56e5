"""Faults for real processes. Each does its harm, waits, and repairs what an operator would."""

from contextlib import asynccontextmanager, suppress
from statistics import median

import psutil
import trio

from tests.clusters import eventually, wait_gone
from tests.e2e.shell import RUNTIME
from tests.simulation.history import Fault, record
from tests.storms.cluster import NODE_TIMEOUT, family_of, workers_of

SIGNALS = (
    "kill_worker",
    "pause_worker",
    "pause_client",
    "pause_agent_until_lost",
    "pause_node_until_lost",
    "kill_node",
    "pause_head",
    "kill_head",
    "kill_owner",
    "pause_store",
    "kill_store",
)
PARTITIONS = ("partition", "isolate_until_lost", "cut_from_head_until_lost")
_ONLY_WITH_SQLITE = ("pause_store", "kill_store")


def kinds_for(hosts, database):
    """All the faults that such a cluster can have."""
    kinds = SIGNALS + (PARTITIONS if hosts[0].namespace else ())
    if database is None:
        return kinds
    cut = ("cut_leader_from_database",) if hosts[0].namespace else ()
    kinds = tuple(kind for kind in kinds if kind not in _ONLY_WITH_SQLITE)
    return (*kinds, "kill_leader", "pause_leader", *cut, "hand_over", "stop_database")


class Faults:
    def __init__(self, cluster, random):
        self._cluster = cluster
        self._random = random
        self.takeovers = []
        """The kind of each fault that replaced the leader, and the seconds until new work had started."""

    async def kill_worker(self):
        worker = await self._pick_worker("kill_worker")
        with suppress(psutil.NoSuchProcess):
            worker.kill()

    async def pause_worker(self):
        async with _paused([await self._pick_worker("pause_worker")]):
            await self._a_while()

    async def pause_client(self):
        name = self._pick("pause_client", list(self._cluster.clients))
        async with _paused([psutil.Process(self._cluster.clients[name].pid)]):
            await self._a_while()

    async def pause_agent_until_lost(self):
        """Its workers go on answering, beside their successors."""
        await self._until_lost(_paused([self._pick_agent("pause_agent", self._cluster.hosts)]))

    async def pause_node_until_lost(self):
        await self._until_lost(_paused(family_of(self._pick_agent("pause_node", self._cluster.hosts).pid)))

    async def kill_node(self):
        """Always the last, so that the others live long enough to show a leak."""
        await self._kill_and_restart(self._cluster.hosts[-1], "node")

    async def pause_head(self):
        self._note("pause_head", (host := await self._cluster.leader()).name)
        async with _paused([self._cluster.daemon(host, "head")]):
            await trio.sleep(NODE_TIMEOUT + 0.5)

    async def kill_head(self):
        await self._kill_and_restart(await self._cluster.leader(), "head")

    async def kill_leader(self):
        """Its head is started again only after the standby has taken over."""
        self._note("kill_leader", (host := await self._cluster.leader()).name)
        (head := self._cluster.daemon(host, "head")).kill()
        await self._wait_for_takeover("kill_leader", host)
        await wait_gone(head.pid)
        await self._cluster.start(host)

    async def pause_leader(self):
        self._note("pause_leader", (host := await self._cluster.leader()).name)
        async with _paused([self._cluster.daemon(host, "head")]):
            await self._wait_for_takeover("pause_leader", host)
        await self._wait_for_standby()

    async def cut_leader_from_database(self):
        host = await self._cluster.leader()
        async with self._severed("cut_leader_from_database", host, [self._cluster.database.host]):
            await self._wait_for_takeover("cut_leader_from_database", host)
        await self._wait_for_standby()

    async def hand_over(self):
        await self._wait_for_standby()
        self._note("hand_over", (host := await self._cluster.leader()).name)
        said = await self._cluster.run(host, RUNTIME, "handover")
        self.takeovers.append(("hand_over", float(said.split()[-2])))

    async def stop_database(self):
        """It crashes, and may stay down for longer than a node may be silent."""
        self._note("stop_database", "")
        server = self._cluster.database.server
        await trio.to_thread.run_sync(server.stop)
        try:
            await trio.sleep(self._random.uniform(1, 2 * NODE_TIMEOUT))
        finally:
            server.start()
        await self._wait_for_standby()

    async def kill_owner(self):
        """A replica of the keyed deployment."""
        worker = await self._pick_worker("kill_owner", ("Ledger", "SlowLedger"))
        with suppress(psutil.NoSuchProcess):
            worker.kill()

    async def pause_store(self):
        async with _paused([await self._pick_store("pause_store")]):
            await self._a_while()

    async def kill_store(self):
        """The head starts it again."""
        (store := await self._pick_store("kill_store")).kill()
        await wait_gone(store.pid)

    async def partition(self):
        one, other = self._random.sample(self._cluster.hosts, 2)
        async with self._severed("partition", one, [other]):
            await self._a_while()

    async def isolate_until_lost(self):
        host = self._other_than(await self._cluster.leader())
        others = [each for each in self._cluster.hosts if each != host]
        await self._until_lost(self._severed("isolate", host, others))

    async def cut_from_head_until_lost(self):
        """The third host still reaches both its actors and their successors."""
        leader = await self._cluster.leader()
        await self._until_lost(self._severed("cut_from_head", self._other_than(leader), [leader]))

    def _other_than(self, host):
        return self._random.choice([each for each in self._cluster.hosts if each != host])

    async def _wait_for_takeover(self, kind, old):
        began = trio.current_time()
        with trio.fail_after(90):
            while await self._cluster.leader() == old:  # noqa: ASYNC110
                await trio.sleep(0.05)
        self.takeovers.append((kind, trio.current_time() - began))

    async def _wait_for_standby(self):
        with trio.fail_after(90):
            while not (await self._cluster.ask_witness())["standbys"]:  # noqa: ASYNC110
                await trio.sleep(0.25)

    @asynccontextmanager
    async def _severed(self, kind, host, others):
        self._note(kind, f"{host.name} from {' '.join(other.name for other in others)}")
        await host.ignore(others)
        for other in others:
            await other.ignore([host])
        yield
        for each in host, *others:
            await each.ignore([])

    async def _kill_and_restart(self, host, role):
        self._note(f"kill_{role}", host.name)
        process = self._cluster.daemon(host, role)
        process.kill()
        await wait_gone(process.pid)
        await self._cluster.start(host)

    async def _a_while(self):
        await trio.sleep(self._random.uniform(0.2, 2))

    async def _until_lost(self, fault):
        """And a little longer, for its actors to start elsewhere. Then until it has joined again."""
        async with fault:
            await self._wait_for_next(" is gone")
            await self._a_while()
            joins = self._cluster.count_in_head_log(" joined")
        await self._wait_for_next(" joined", joins)

    async def _wait_for_next(self, text, count=None):
        count = count or self._cluster.count_in_head_log(text)
        # Bounded, as a busy machine can make the head lose a node just before its fault begins.
        with trio.move_on_after(15 * NODE_TIMEOUT):
            while self._cluster.count_in_head_log(text) == count:  # noqa: ASYNC110
                await trio.sleep(0.25)

    async def _pick_worker(self, kind, names=None):
        agents = [self._cluster.daemon(host, "node").pid for host in self._cluster.hosts]
        workers = await eventually(
            lambda: [each for agent in agents for each in workers_of(agent, names)], 90
        )
        return self._pick(kind, workers)

    async def _pick_store(self, kind):
        stores = await eventually(lambda: self._cluster.homes[self._cluster.hosts[0]].running("store"), 90)
        return self._pick(kind, [psutil.Process(each.pid) for each in stores])

    def _pick_agent(self, kind, hosts):
        return self._cluster.daemon(self._pick(kind, hosts), "node")

    def _pick(self, kind, choices):
        self._note(kind, str(choice := self._random.choice(choices)))
        return choice

    def _note(self, kind, subject):
        record(self._cluster.journal, Fault(kind, subject))


def describe_takeovers(takeovers):
    for kind in sorted({kind for kind, _ in takeovers}):
        times = [seconds for each, seconds in takeovers if each == kind]
        yield f"{kind}: {median(times):.2f} s ({min(times):.2f} to {max(times):.2f}), of {len(times)}"


@asynccontextmanager
async def _paused(processes):
    try:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()
