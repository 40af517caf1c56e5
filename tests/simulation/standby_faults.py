"""The faults of a cluster with several heads. None of them is a reason to end a node or a worker."""

from contextlib import suppress

import trio

import actors
from runtime.services._election import ElectionService
from tests.simulation.database import DATABASE
from tests.simulation.faults import Faults
from tests.simulation.history import MEMORY, Fault, record

STANDBY_KINDS = {
    "kill_leader": 4,
    "power_off_leader": 3,
    "pause_leader": 4,
    "isolate_leader": 3,
    "cut_leader_from_database": 4,
    "kill_standby": 2,
    "stop_database": 4,
    "pause_database": 2,
    "slow_database": 2,
    "hand_over": 4,
}
"""With their weights."""


class StandbyFaults(Faults):
    async def kill_leader(self):
        if leader := await self._pick_leader("kill_leader"):
            await self._restart(leader)

    async def power_off_leader(self):
        if leader := await self._pick_leader("power_off_leader"):
            pairs = self._links.sever([leader.machine], [DATABASE, *self._machines])
            await self._restart(leader)
            self._links.heal(pairs)

    async def pause_leader(self):
        if leader := await self._pick_leader("pause_leader"):
            await self._pause([leader])

    async def isolate_leader(self):
        await self._cut_off_leader("isolate_leader", [DATABASE, *self._machines])

    async def cut_leader_from_database(self):
        await self._cut_off_leader("cut_leader_from_database", [DATABASE])

    async def kill_standby(self):
        others = [each for each in self._cluster.heads.values() if each is not self._cluster.head]
        if standby := self._pick("kill_standby", others):
            await self._restart(standby)

    async def stop_database(self):
        """This and the next often last for longer than a node or a client may be silent."""
        await self._next_write()
        record(MEMORY, Fault("stop_database", DATABASE))
        self._cluster.database.outages += 1
        await self._a_while()
        await self._a_while()
        self._cluster.database.outages -= 1

    async def pause_database(self):
        await self._next_write()
        record(MEMORY, Fault("pause_database", DATABASE))
        for _ in range(2):
            await self._pause([self._cluster.database.process])

    async def slow_database(self):
        if leader := await self._pick_leader("slow_database"):
            pair = frozenset((leader.machine, DATABASE))
            self._links.delays[pair] = self._random.choice((0.1, 0.3, 1, 3)) * self._beat
            await self._a_while()
            self._links.delays.pop(pair, None)

    async def hand_over(self):
        async def operate(process):
            async with self._cluster.connect(process) as connection:
                session = connection._session
                with suppress(actors.ActorDied, actors.ActorUnreachable):
                    epoch = (await connection.status()).head.epoch
                    if await ElectionService.at(session.endpoint, session.head).hand_over(epoch):
                        record(MEMORY, Fault("hand_over", f"from epoch {epoch}"))

        operator = self._world.start(f"operator{next(self._world.numbers)}", operate)
        with trio.move_on_after(6 * self._beat):
            await operator.wait()
        operator.kill()

    async def _pick_leader(self, kind):
        await self._next_write()
        return self._pick(kind, [self._cluster.head])

    async def _next_write(self):
        """Half of the time, wait until a write is on its way to the store, or its reply on the way back."""
        cluster, seen = self._cluster, self._cluster.writes
        if self._random.random() < 0.5:
            with trio.move_on_after(2 * self._beat):
                await cluster.write_sent.wait_until(lambda: cluster.writes > seen)
            await self._mid_flight()

    async def _cut_off_leader(self, kind, machines):
        if leader := await self._pick_leader(kind):
            pairs = self._links.sever([leader.machine], machines)
            await self._a_while()
            self._links.heal(pairs)
