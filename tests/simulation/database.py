"""A stand-in for the Postgres that several heads share: one SQLite file, on a machine of its own."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

import outcome
import trio

from actors.wire import ChangeNotifier
from runtime.base._errors import StoreUnavailable
from runtime.head.storage._connection import StoreSetup
from runtime.store._head_file import open_head_file
from runtime.store._head_schema import HEAD_STORE
from runtime.store._lease import HEAD_LEASE
from runtime.store._sql import Purpose
from runtime.store._sqlite import SqliteDatabase
from runtime.testing._machines import World

DATABASE = "database"
"""The machine to cut a head off from."""


@dataclass
class _Request:
    machine: str
    purpose: Purpose
    work: Callable
    result: outcome.Outcome | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Database:
    """A transaction that has been sent arrives in the end, even if its head has stepped down or died."""

    def __init__(self, world: World, setup: StoreSetup) -> None:
        self.outages = 0
        """How many faults keep it down."""
        self._links = world.links
        self._sent: list[_Request] = []
        self._changes = ChangeNotifier()
        file = open_head_file(setup.place, setup.keyring, lambda _: None, syncs=False)
        with closing(file), file.transaction("write") as transaction:
            for statement in HEAD_LEASE.migrations[0]:
                transaction.run(statement)
        self.process = world.start(DATABASE, lambda _: self._serve(setup))

    async def transact(self, machine: str, purpose: Purpose, work: Callable):
        self._sent.append(request := _Request(machine, purpose, work))
        self._changes.notify()
        await request.done.wait()
        await self._travel(machine)
        self._check_up()  # The transaction may have committed.
        return request.result.unwrap()

    async def _serve(self, setup: StoreSetup) -> None:
        async def deliver(request: _Request, earlier: _Request | None) -> None:
            await self._travel(request.machine)
            if earlier is not None:
                await earlier.done.wait()
            request.result = outcome.capture(run, request)
            request.done.set()

        def run(request: _Request):
            self._check_up()
            with file.transaction(request.purpose) as transaction:
                return request.work(transaction)

        latest: dict[str, _Request] = {}
        with closing(SqliteDatabase(setup.place, HEAD_STORE, trio.current_time, syncs=False)) as file:
            async with trio.open_nursery() as nursery:
                while True:
                    await self._changes.wait_until(lambda: self._sent)
                    request = self._sent.pop(0)
                    nursery.start_soon(deliver, request, latest.get(request.machine))
                    latest[request.machine] = request

    async def _travel(self, machine: str) -> None:
        links = self._links
        while (delay := links.delay_between(machine, DATABASE)) == math.inf:
            await links.healed.wait_until(lambda: links.delay_between(machine, DATABASE) < math.inf)
        await trio.sleep(delay)

    def _check_up(self) -> None:
        if self.outages:
            raise StoreUnavailable("the database (it is down)")
