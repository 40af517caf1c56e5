"""A simulated cluster with several heads. One SQLite file stands in for their Postgres."""

from contextlib import asynccontextmanager, closing

import trio

from actors.wire import ActorHost, open_endpoint, use_actor_host
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import limits_of
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.leading._candidate import Candidate
from runtime.head.storage._connection import StoreSetup
from runtime.model._cluster_file import parse_scaling
from runtime.store._head_file import open_head_file
from runtime.store._head_schema import HEAD_STORE
from runtime.store._lease import HEAD_LEASE, HeadRecord
from runtime.store._secrets import Keyring, key_from
from runtime.store._sqlite import SqliteDatabase
from runtime.testing._daemons import _PORT, _TOKEN, HEAD, Daemons

DATABASE = "database"
"""The machine to cut a head off from. Only the lease goes through it, which leaves the store to its fence."""


class StandbyDaemons(Daemons):
    """Nodes and clients are given only the first head's address."""

    def __init__(self, world, settings, folder):
        self.heads = {}
        self.candidates = {}
        self.is_database_up = True
        self._store = StoreSetup(folder / "store.db", Keyring(key_from(_TOKEN)), syncs=False)
        database = open_head_file(self._store.place, self._store.keyring, lambda _: None, syncs=False)
        with closing(database), database.transaction("write") as transaction:
            for statement in HEAD_LEASE.migrations[0]:
                transaction.run(statement)
        super().__init__(world, settings, folder)

    def leaders(self):
        """The machines whose heads believe that they lead."""
        return [name for name, each in self.candidates.items() if each.epoch and self.heads[name].alive]

    def start_head(self, machine=HEAD):
        database = None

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

            nonlocal database
            with closing(
                database := SqliteDatabase(self._store.place, HEAD_STORE, trio.current_time, syncs=False)
            ):
                async with candidate.running(listen, lead):
                    await trio.sleep_forever()

        async def transact(purpose, work):
            await travel()
            if not self.is_database_up:
                raise StoreUnavailable("the database (it is down)")
            with database.transaction(purpose) as transaction:
                result = work(transaction)
            await travel()
            return result

        async def travel():
            links = self.world.links
            await links.healed.wait_until(lambda: links.delay_between(machine, DATABASE) < float("inf"))
            await trio.sleep(links.delay_between(machine, DATABASE))

        url = f"ws://{machine}:{_PORT}"
        own = HeadRecord(f"{machine}.{next(self.world.numbers)}", machine, url, "", "", "", 0)
        self.candidates[machine] = candidate = Candidate(own, transact, self.settings.leader_timeout)
        self.heads[machine] = self.world.start(machine, main)
