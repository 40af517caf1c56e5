"""The data that the dashboard's page fetches. Nothing here changes the cluster."""

import time
from collections.abc import Callable
from typing import TypeAlias

import trio

import actors
from actors.wire import Address, Endpoint
from runtime.base._settings import Settings
from runtime.base._text import first_line, for_terminal
from runtime.base.logs._lines import LineSplitter
from runtime.client.observe._log_reader import LogReader
from runtime.head.dashboard._auth import Refused
from runtime.head.dashboard._history import Point
from runtime.head.dashboard._surveyor import Surveyor
from runtime.head.dashboard._troubles import find_troubles, fold_repeats
from runtime.head.observe._collector import Collector
from runtime.model._status import shape_of_demand
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._jobs import JobsService
from runtime.services._observing import EventLogService

Query: TypeAlias = dict[str, str]
Charts: TypeAlias = dict[str, list[Point]]

_LATEST_EVENTS = 8
_LATEST_JOBS = 200
_LINES_PER_LOG = 500
_MOST_LOGS = 10


class Views:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        history: Callable[[], Charts],
        other_dashboards: Callable[[], list[str]],
        nursery: trio.Nursery,
    ) -> None:
        self._head = head = Address(endpoint.address.url)  # On a standby, this stands for the leader.
        self.other_dashboards = other_dashboards
        self._endpoint = endpoint
        self._history = history
        self._cluster_info = ClusterInfoService.at(endpoint, head)
        self._events = EventLogService.at(endpoint, head)
        self._jobs = JobsService.at(endpoint, head)
        self._collector = Collector.at(endpoint, head)
        self._surveyor = Surveyor(endpoint, settings)
        nursery.start_soon(self._surveyor.run)

    async def metrics(self) -> bytes:
        return (await self._collector.exposition()).encode()

    async def find_leader(self) -> None:
        """Raises within `handshake_timeout`, where a call would wait for longer than a scraper does."""
        await self._endpoint.identify(self._head.url)

    async def cluster(self, query: Query) -> object:
        status = await self._cluster_info.status()
        events = await self._events.read(0, False)
        jobs = await self._jobs.listing()
        now = time.time()
        history = self._history()
        return {
            "now": now,
            "status": status,
            "other_dashboards": self.other_dashboards(),
            "shapes": [str(shape_of_demand(each)) for each in status.demands],
            "troubles": find_troubles(status, events, history, now),
            "history": history if "charts" in query else {},
            "events": fold_repeats(events)[-_LATEST_EVENTS:],
            "jobs": [job for n, job in enumerate(jobs) if not job.has_ended or n >= len(jobs) - _LATEST_JOBS],
        }

    async def tree(self, query: Query) -> object:
        return await self._surveyor.tree()

    async def events(self, query: Query) -> object:
        return fold_repeats(await self._events.read(0, False))

    async def logs(self, query: Query) -> object:
        subject = query.get("of", "")
        reader = LogReader(self._endpoint, self._head, subject, _LINES_PER_LOG, _MOST_LOGS)
        lines: dict[str, list[str]] = {}
        for each in await reader.read_to_end():
            lines.setdefault(each.label, []).extend(each.lines)
        latest = list(lines)[-_MOST_LOGS:]
        passages = [{"label": label, "lines": _last_lines(lines[label])} for label in latest]
        return {"found": reader.found, "passages": passages, "unanswered": reader.unanswered}

    async def job_output(self, query: Query) -> object:
        try:
            tail = await self._jobs.read_tail(query.get("id", ""))
        except actors.RemoteError as error:
            raise Refused(404, first_line(str(error))) from None
        splitter = LineSplitter()
        return _last_lines(splitter.feed(tail) + splitter.finish())


def _last_lines(lines: list[str]) -> list[str]:
    return [for_terminal(line) for line in lines[-_LINES_PER_LOG:]]
