"""The machines of a run with two or three heads."""

from contextlib import asynccontextmanager
from dataclasses import replace

from actors.wire import ChangeNotifier
from runtime.testing._daemons import HEAD
from runtime.testing._machines import Process, current_process
from tests.simulation.history import MEMORY, Wrote, record
from tests.simulation.site import Site
from tests.simulation.standby import StandbyDaemons


class StandbySite(Site, StandbyDaemons):
    """Both the lease and the store go through the database."""

    def __init__(self, world, settings, folder) -> None:
        self.writes = 0
        """How many writes the heads have sent to their store."""
        self.write_sent = ChangeNotifier()
        # As with the defaults, nodes and clients have time to notice a takeover and find the new leader.
        beat = settings.heartbeat_interval
        limits = {"leader_timeout": 2, "node_timeout": 6, "lease_timeout": 8, "head_timeout": 10}
        super().__init__(world, replace(settings, **{name: n * beat for name, n in limits.items()}), folder)
        self.head_machines = [HEAD, "standby1", "standby2"][: world.random.choice((2, 2, 3))]
        for machine in self.head_machines[1:]:
            self.start_head(machine)

    @property
    def head(self) -> Process:
        """The latest leader, or the first head if none leads."""
        return self.heads[max(self.leaders(), key=lambda each: self.candidates[each].epoch, default=HEAD)]

    def replace_head(self, dead: Process) -> None:
        self.start_head(dead.machine)

    @asynccontextmanager
    async def open_store(self, *_):
        machine = current_process.get().machine
        epoch = self.candidates[machine].epoch

        async def transact(purpose, work):
            def write(transaction):
                result = work(transaction)
                [(latest,)] = transaction.run("SELECT epoch FROM head_lease")()
                record(MEMORY, Wrote(machine, epoch, latest))
                return result

            await self.wait_for_the_disk()
            if is_write := purpose.endswith("write"):
                self.writes += 1
                self.write_sent.notify()
            return await self.database.transact(machine, purpose, write if is_write else work)

        yield transact
