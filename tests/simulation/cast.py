"""The workload's actors and task. Each writes what it does to a journal, and answers with its worker's id."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
import runtime
from runtime.client.session._session import current_session
from tests.simulation.history import Ran, Started, record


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


class Parent(Scribe):
    """Each incarnation owns a child, which must go with it."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._child = await runtime.current_cluster().spawn(
            Scribe, self.journal, "child", 0, restart="permanent", max_restarts=1000, wait_for_node=True
        )
        yield

    @actors.idempotent
    async def child(self) -> Scribe:
        return self._child


async def chore(journal: str, op: str, seconds: float) -> str:
    worker = _note_run(journal, op)
    await trio.sleep(seconds)
    return worker
