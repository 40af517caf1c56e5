"""The data that the dashboard's page fetches. Nothing here changes the cluster."""

import json
import re
import shlex
import time
from collections.abc import Callable
from typing import TypeAlias

import trio

import actors
from actors.wire import Address, Endpoint
from runtime.base._errors import StoreUnavailable
from runtime.base._settings import Settings
from runtime.base._text import first_line, for_terminal
from runtime.base.logs._lines import LineSplitter
from runtime.client.keyed._store import reach_key_store
from runtime.client.observe._log_reader import LogReader
from runtime.head.dashboard._auth import Refused
from runtime.head.dashboard._evidence import links_of
from runtime.head.dashboard._surveyor import Surveyor
from runtime.head.dashboard._troubles import find_troubles, fold_repeats
from runtime.head.observe._collector import Collector
from runtime.model._status import shape_of_demand
from runtime.model.keyed._keys import decode_key, encode_key
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._jobs import JobsService
from runtime.services._observing import Event, EventLogService, Excerpt
from runtime.services._serving import ControllerService

Query: TypeAlias = dict[str, str]

_LATEST_EVENTS = 8
_LATEST_JOBS = 200
_LINES_PER_LOG = 500
_MOST_LOGS = 10
_MOST_MATCHES = 2000
_KEYS_PER_PAGE = 100


class Views:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        other_dashboards: Callable[[], list[str]],
        nursery: trio.Nursery,
    ) -> None:
        self._head = head = Address(endpoint.address.url)  # On a standby, this stands for the leader.
        self.other_dashboards = other_dashboards
        self._endpoint = endpoint
        self._settings = settings
        self._cluster_info = ClusterInfoService.at(endpoint, head)
        self._controller = ControllerService.at(endpoint, head)
        self._events = EventLogService.at(endpoint, head)
        self._jobs = JobsService.at(endpoint, head)
        self._collector = Collector.at(endpoint, head)
        self._key_store = reach_key_store(endpoint, head, nursery.start_soon)
        self._surveyor = Surveyor(endpoint, settings)
        nursery.start_soon(self._surveyor.run)

    async def metrics(self) -> bytes:
        return (await self._collector.exposition()).encode()

    async def find_leader(self) -> None:
        """Raises within `handshake_timeout`, where a call would wait for longer than a scraper does."""
        await self._endpoint.identify(self._head.url)

    async def cluster(self, query: Query) -> object:
        status = await self._cluster_info.status()
        seen = await self._collector.observe([each.name for each in status.deployments], "charts" in query)
        events = await self._events.read(0, False)
        all_jobs = await self._jobs.listing()
        jobs = [
            job for n, job in enumerate(all_jobs) if not job.has_ended or n >= len(all_jobs) - _LATEST_JOBS
        ]
        now = time.time()
        return {
            "now": now,
            "status": status,
            "own_head": self._head.url,
            "other_dashboards": self.other_dashboards(),
            "shapes": [str(shape_of_demand(each)) for each in status.demands],
            "troubles": find_troubles(status, events, all_jobs, seen, now),
            "traffic": seen.traffic,
            "sample": seen.sample,
            "history": seen.points,
            "events": _describe_events(events, _LATEST_EVENTS),
            "jobs": [{**vars(job), "command_line": shlex.join(job.command)} for job in jobs],
        }

    async def tree(self, query: Query) -> object:
        return await self._surveyor.tree()

    async def events(self, query: Query) -> object:
        events = await self._events.read(0, False)
        return _describe_events(events, len(events))

    async def logs(self, query: Query) -> object:
        """Return the matches of a search, or else the lines around a failure, or else the ends of logs."""
        reader = LogReader(self._endpoint, self._head, query.get("of", ""), _LINES_PER_LOG, _MOST_LOGS)
        terms = [query["filter"]] if "filter" in query else []
        terms += _failed_request_terms(query["failed"], self._settings.json_logs) if "failed" in query else []
        if terms:
            excerpts = await reader.search(terms, _MOST_MATCHES)
            return _describe_excerpts("matches", excerpts, reader.unanswered)
        if query.get("at") == "failure" and (excerpts := await reader.find_failure(_LINES_PER_LOG)):
            return _describe_excerpts("failures", excerpts, reader.unanswered)
        lines: dict[str, list[str]] = {}
        for each in await reader.read_to_end():
            lines.setdefault(each.label, []).extend(each.lines)
        latest = list(lines)[-_MOST_LOGS:]
        return {
            "kind": "ends",
            "found": reader.found,
            "passages": [{"label": label, "lines": _last_lines(lines[label])} for label in latest],
            "is_cut": reader.found >= _MOST_LOGS
            or any(len(each) >= _LINES_PER_LOG for each in lines.values()),
            "unanswered": reader.unanswered,
        }

    async def keys(self, query: Query) -> object:
        """List a page of keys, and describe one. States and arguments are users' data, and are left out."""
        name = query.get("of", "")
        # The first call to the store starts it, which only a keyed deployment is a reason for.
        if not any(each.name == name and each.backlog for each in await self._controller.status()):
            raise Refused(404, f"There is no keyed deployment named {name!r}.")
        try:
            prefix, after, key = (
                encode_key(query[each], each) if each in query else b"" for each in ("prefix", "after", "key")
            )
            keys = await self._key_store.list_keys(name, prefix, after, _KEYS_PER_PAGE + 1)
            contents = await self._key_store.read_key(name, key) if key else None
        except ValueError as error:
            raise Refused(400, str(error)) from None
        except StoreUnavailable as error:
            raise Refused(503, str(error)) from None
        fields = "id", "timer", "method", "seconds", "attempts", "error"
        return {
            "keys": [decode_key(each) for each in keys[:_KEYS_PER_PAGE]],
            "has_more": len(keys) > _KEYS_PER_PAGE,
            "contents": contents
            and {
                "state_bytes": None if contents.state is None else len(contents.state),
                "pending": [{field: getattr(each, field) for field in fields} for each in contents.pending],
                "has_more": contents.has_more,
            },
        }

    async def job_output(self, query: Query) -> object:
        try:
            tail = await self._jobs.read_tail(query.get("id", ""))
        except actors.RemoteError as error:
            raise Refused(404, first_line(str(error))) from None
        splitter = LineSplitter()
        return _last_lines(splitter.feed(tail) + splitter.finish())


def _last_lines(lines: list[str]) -> list[str]:
    return [for_terminal(line) for line in lines[-_LINES_PER_LOG:]]


def _describe_events(events: list[Event], most: int) -> list[dict[str, object]]:
    latest = fold_repeats(events)[-most:]
    return [{**vars(event), "earlier": earlier, "links": links_of(event)} for event, earlier in latest]


def _describe_excerpts(kind: str, excerpts: list[Excerpt], unanswered: list[str]) -> object:
    passages, room = [], _MOST_MATCHES
    for each in reversed(excerpts):
        if each.lines and (room >= len(each.lines) or (room and each.mark is None)):
            lines = [for_terminal(line) for line in each.lines[-room:]]
            passages.append({"label": each.label, "lines": lines, "mark": each.mark})
            room -= len(lines)
    return {
        "kind": kind,
        "found": len(excerpts),
        "passages": passages[::-1],
        "matches": sum(each.matches for each in excerpts),
        "unanswered": unanswered,
    }


def _failed_request_terms(deployment: str, is_json: bool) -> list[str]:
    """What the access log's line has for a request to this deployment that ended in a server error."""
    quoted = json.dumps(deployment)
    if is_json:
        return ['"status": 5', f'"deployment": {quoted}']
    is_word = re.fullmatch(r"[\w.:+/@-]+", deployment, re.ASCII)
    return [" status=5", f" deployment={deployment if is_word else quoted} "]
