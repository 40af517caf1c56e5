"""What the dashboard's page is told about the cluster. Nothing here changes it."""

import math
import time
from collections.abc import Callable
from typing import TypeAlias

import trio

import actors
from actors.wire import Endpoint, Service
from runtime._needs import Needs
from runtime._session import Session
from runtime._settings import Settings
from runtime._survey import Branch, survey
from runtime._text import for_terminal
from runtime.dashboard._gate import Refused
from runtime.dashboard._history import Point
from runtime.dashboard._troubles import find_troubles
from runtime.head._events import EVENTS, EventLog
from runtime.jobs._jobs import Jobs
from runtime.jobs._records import JOBS
from runtime.logs._lines import LineSplitter
from runtime.logs._reader import LogReader
from runtime.observe._collector import COLLECTOR, Collector

Query: TypeAlias = dict[str, str]

_LATEST_EVENTS = 8
_LATEST_JOBS = 200
_LINES_PER_LOG = 500
_MOST_LOGS = 10


class Views:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        history: Callable[[], dict[str, list[Point]]],
        nursery: trio.Nursery,
    ) -> None:
        head = endpoint.address
        self._session = Session(endpoint, head, settings, None, None, nursery)
        self._history = history
        self._events = endpoint.service(EventLog, Service(head, EVENTS))
        self._jobs = endpoint.service(Jobs, Service(head, JOBS))
        self._collector = endpoint.service(Collector, Service(head, COLLECTOR))
        self._surveying = trio.Lock()
        self._tree: list[Branch] = []
        self._tree_expiry = -math.inf

    async def metrics(self) -> bytes:
        return (await self._collector.exposition()).encode()

    async def cluster(self, query: Query) -> object:
        status = await self._session.front.status()
        events = await self._events.read(0, False)
        jobs = await self._jobs.listing()
        now = time.time()
        history = self._history()
        return {
            "now": now,
            "status": status,
            "shapes": [str(Needs(each.resources, each.labels).shape) for each in status.demands],
            "troubles": find_troubles(status, events, history, now),
            "history": history if "charts" in query else {},
            "events": events[-_LATEST_EVENTS:],
            "jobs": [job for n, job in enumerate(jobs) if not job.has_ended or n >= len(jobs) - _LATEST_JOBS],
        }

    async def tree(self, query: Query) -> object:
        """This asks every process, so all who look share one answer, and a slow one is kept for longer."""
        async with self._surveying:
            if (began := trio.current_time()) >= self._tree_expiry:
                self._tree = await survey(self._session)
                self._tree_expiry = trio.current_time() + max(1.0, trio.current_time() - began)
        return self._tree

    async def events(self, query: Query) -> object:
        return await self._events.read(0, False)

    async def logs(self, query: Query) -> object:
        reader = LogReader(self._session.endpoint, self._session.head, query.get("of", ""), _LINES_PER_LOG)
        lines: dict[tuple[str, str, str | None], list[str]] = {}
        for each in await reader.read_to_end():
            lines.setdefault((each.label, each.id, each.node), []).extend(each.lines)
        passages = [
            {"label": label, "id": id, "node": node, "lines": _last_lines(text)}
            for (label, id, node), text in list(lines.items())[-_MOST_LOGS:]
        ]
        return {"found": reader.found, "passages": passages, "unanswered": reader.unanswered}

    async def job_output(self, query: Query) -> object:
        try:
            tail = await self._jobs.read_tail(query.get("id", ""))
        except actors.RemoteError as error:
            raise Refused(404, str(error).partition("\n")[0]) from None
        splitter = LineSplitter()
        return _last_lines(splitter.feed(tail) + splitter.finish())


def _last_lines(lines: list[str]) -> list[str]:
    return [for_terminal(line) for line in lines[-_LINES_PER_LOG:]]
