"""A simulated cluster with several heads."""

from contextlib import asynccontextmanager
from functools import partial

import trio

from actors.wire import ActorHost, open_endpoint, use_actor_host
from runtime.base._settings import limits_of
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.leading._candidate import Candidate
from runtime.head.storage._connection import StoreSetup
from runtime.model._cluster_file import parse_scaling
from runtime.store._lease import HeadRecord
from runtime.store._secrets import Keyring, key_from
from runtime.testing._daemons import _PORT, _TOKEN, HEAD, Daemons
from tests.simulation.database import Database


class StandbyDaemons(Daemons):
    """Nodes and clients are given only the first head's address.

    Only the lease goes through `database`, which leaves the store to its fence.
    """

    def __init__(self, world, settings, folder):
        self.heads = {}
        self.candidates = {}
        self._store = StoreSetup(folder / "store.db", Keyring(key_from(_TOKEN)), syncs=False)
        self.database = Database(world, self._store)
        super().__init__(world, settings, folder)

    def leaders(self):
        """The machines whose heads believe that they lead."""
        return [name for name, each in self.candidates.items() if each.epoch and self.heads[name].alive]

    def start_head(self, machine=HEAD):
        async def main(process):
            @asynccontextmanager
            async def listen():
                with use_actor_host(ActorHost(limits=limits_of(self.settings), threads=False)):
                    async with open_endpoint(_TOKEN, port=_PORT, network=process.network) as endpoint:
                        yield endpoint

            def lead(endpoint, epoch):
                scaling = AutoscalerSetup(*parse_scaling({}), trio.Event())
                logs = self._folder / f"{machine}-logs"
                return open_head(endpoint, self.settings, self._store, logs, scaling, self.keys, epoch)

            async with candidate.running(listen, lead):
                await trio.sleep_forever()

        transact = partial(self.database.transact, machine)
        url = f"ws://{machine}:{_PORT}"
        own = HeadRecord(f"{machine}.{next(self.world.numbers)}", machine, url, "", "", "", 0)
        self.candidates[machine] = candidate = Candidate(own, transact, self.settings.leader_timeout)
        self.heads[machine] = self.world.start(machine, main)
