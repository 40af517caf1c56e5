"""Faults for real processes. Each does its harm, waits, and repairs what an operator would."""

from contextlib import asynccontextmanager, suppress

import psutil
import trio

from tests.clusters import eventually, wait_gone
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


class Faults:
    def __init__(self, cluster, random):
        self._cluster = cluster
        self._random = random
        self._head_host, *self._other_hosts = cluster.hosts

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
        self._note("pause_head", self._head_host.name)
        async with _paused([self._cluster.daemon(self._head_host, "head")]):
            await trio.sleep(NODE_TIMEOUT + 0.5)

    async def kill_head(self):
        await self._kill_and_restart(self._head_host, "head")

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
        host = self._random.choice(self._other_hosts)
        others = [each for each in self._cluster.hosts if each != host]
        await self._until_lost(self._severed("isolate", host, others))

    async def cut_from_head_until_lost(self):
        """The third host still reaches both its actors and their successors."""
        host = self._random.choice(self._other_hosts)
        await self._until_lost(self._severed("cut_from_head", host, [self._head_host]))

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
        stores = await eventually(lambda: self._cluster.homes[self._head_host].running("store"), 90)
        return self._pick(kind, [psutil.Process(each.pid) for each in stores])

    def _pick_agent(self, kind, hosts):
        return self._cluster.daemon(self._pick(kind, hosts), "node")

    def _pick(self, kind, choices):
        self._note(kind, str(choice := self._random.choice(choices)))
        return choice

    def _note(self, kind, subject):
        record(self._cluster.journal, Fault(kind, subject))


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
