"""The workload's actors and task. Each writes what it does to a journal, and answers with its worker's id."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
import runtime
from runtime.client.session._session import current_session
from runtime.testing._machines import current_process
from tests.simulation.history import ABORT_CODE, Ran, Started, TornDown, record


def _note_run(journal: str, op: str) -> str:
    worker = current_session().owner
    record(journal, Ran(op, worker))
    return worker


class Scribe(actors.Actor, grace=0.5):
    def __init__(self, journal: str, target: str, cpus: float, version: str | None = None) -> None:
        self.journal = journal
        session = current_session()
        node = str(session.endpoint.address.node)
        record(journal, Started(session.owner, target, node, os.getpid(), cpus, version))
        if version is not None and version.startswith("broken"):
            raise ValueError("this version cannot start")

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        yield
        await trio.sleep(0.01)
        record(self.journal, TornDown(current_session().owner))

    async def reconfigure(self, config: str) -> None:
        await trio.sleep(0.01)

    async def write(self, op: str, seconds: float) -> str:
        worker = _note_run(self.journal, op)
        await trio.sleep(seconds)
        return worker

    @actors.idempotent
    async def read(self, op: str, seconds: float) -> str:
        return await self.write(op, seconds)

    @actors.stream
    async def count(self, op: str, items: int, seconds: float) -> AsyncIterator[tuple[int, str]]:
        worker = _note_run(self.journal, op)
        for item in range(items):
            await trio.sleep(seconds)
            yield item, worker

    async def crash(self, op: str) -> None:
        _note_run(self.journal, op)
        actors.exit(ValueError("asked to crash"))

    async def note(self, op: str) -> str:
        return await fatal_chore(self.journal, op, False)

    async def abort(self, op: str) -> str:
        return await fatal_chore(self.journal, op, True)


class Front(Scribe):
    @runtime.endpoint
    async def post(self, op: str, seconds: float) -> str:
        return await self.write(op, seconds)

    @runtime.endpoint
    @actors.idempotent
    async def fetch(self, op: str, seconds: float) -> str:
        return await self.write(op, seconds)

    @runtime.endpoint
    @actors.stream
    async def follow(self, op: str, seconds: float) -> AsyncIterator[tuple[int, str]]:
        worker = _note_run(self.journal, op)
        for item in range(2):
            await trio.sleep(seconds)
            yield item, worker


class Parent(Scribe):
    """Each incarnation owns a child, which must go with it."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._child = await runtime.current_cluster().spawn(
            Scribe, self.journal, "child", 0, restart="permanent", max_restarts=1000, wait_for_node=True
        )
        async with super().lifespan():
            yield

    @actors.idempotent
    async def child(self) -> Scribe:
        return self._child


async def fatal_chore(journal: str, op: str, is_fatal: bool) -> str:
    """Return with no pause, or else end the simulated process as `os._exit` would."""
    worker = _note_run(journal, op)
    if is_fatal:
        current_process.get().exit(ABORT_CODE)
        await trio.sleep_forever()
    return worker


async def chore(journal: str, op: str, seconds: float) -> str:
    worker = _note_run(journal, op)
    await trio.sleep(seconds)
    return worker
