"""A supervision tree: restart, escalation and cancellation.

root supervisor
└── Service
    └── its own supervisor, which allows one restart
        └── Connection
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors


class Connection(actors.Actor):
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        print("  connection opened")
        try:
            yield
        finally:
            print("  connection closed")

    async def query(self, seconds: float) -> str:
        try:
            await trio.sleep(seconds)
        except trio.Cancelled:
            print("  query cancelled")
            raise
        return "42"


class Service(actors.Actor):
    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        print("  service started")
        # Past its budget this block raises, which crashes the service: the root takes over.
        async with actors.open_supervisor(max_restarts=1, within=60) as supervisor:
            self._connection = await supervisor.spawn(Connection, name="connection")
            yield

    async def connection(self) -> Connection:
        return self._connection

    async def ask(self, seconds: float = 0) -> str:
        return await self._connection.query(seconds)


async def main() -> None:
    async with actors.open_supervisor() as root:
        print("Start: children start inside their parents")
        service = await root.spawn(Service, name="service")
        connection = await service.connection()

        print("Restart: the connection is killed, and its ref stays good")
        await actors.kill(connection)
        print("  answer:", await service.ask())

        print("Escalation: a second death is over the budget, so the whole service restarts")
        await actors.kill(connection)
        cause = await actors.wait_dead(service, incarnation=1)
        assert isinstance(cause, actors.Crashed)
        print("  answer:", await service.ask())
        print("  the old service crashed with", cause.type_name)

        print("Cancellation: a timeout here reaches the query, two actors down")
        with trio.move_on_after(0.5):
            await service.ask(3600)
        print("  answer:", await service.ask())

        print("Stop: leaving the block stops the whole tree")


if __name__ == "__main__":
    logging.getLogger("actors").disabled = True  # It would report these deliberate crashes.
    trio.run(main)
