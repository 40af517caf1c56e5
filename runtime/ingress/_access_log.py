"""The access log: one line for each request from outside.

It is a file of its own, so that busy traffic does not rotate the ingress's errors away. Lines are put
together by hand and written in batches, because `logging` would cost several times as much for each request.
"""

import json
import os
import re
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import trio

from actors import wire
from runtime.base._waiting import persistently
from runtime.base.logs._files import LogWriter
from runtime.base.logs._query import ACCESS_LOG_LABEL
from runtime.client.session._session import ClusterSession
from runtime.ingress._trips import Trip
from runtime.services._observing import LogKeeperService

_WRITE_INTERVAL_SECONDS = 0.2
_MAX_UNWRITTEN_LINES = 50_000
_MAX_PATH_LENGTH = 1024
_FORMATTED_TOGETHER = 64
"""Code that runs once between other work misses the processor's caches, so lines are made in groups."""
_TEXT = "%s.%03d+00:00 request_id=%s %s queued_ms=%.1f running_ms=%.1f\n"
_JSON = (
    '{"time": "%s.%03d+00:00", "level": "INFO", "logger": "runtime.access", "message": "request", '
    '"request_id": "%s", %s, "queued_ms": %.1f, "running_ms": %.1f, '
)
_WORD = re.compile(r"[\w.:+/@-]+", re.ASCII)
_FIELDS = "client", "protocol", "method", "path", "route", "status", "deployment", "version", "replica"


@dataclass(slots=True)
class Entry:
    request_id: str
    client: str | None
    protocol: str
    method: str
    path: str
    route: str | None
    status: int
    deployment: str
    trip: Trip
    seconds: float
    ended: float
    """Seconds since 1970."""


class AccessLog:
    def __init__(self) -> None:
        self.is_on = False
        self._lines: list[str] = []
        self._entries: list[Entry] = []
        self._abandoned: list[Entry] = []
        self._template, self._show_fields = _TEXT, _as_text
        self._changes = wire.ChangeNotifier()

    def start(self, session: ClusterSession, nursery: trio.Nursery, place: int) -> None:
        """Start the log, if the cluster's settings ask for one."""
        self.is_on = session.settings.access_log
        if session.settings.json_logs:
            source = f'"actor": "Ingress", "node": "{session.endpoint.address.node}", "pid": {os.getpid()}'
            self._template, self._show_fields = _JSON + source + "}\n", _as_json
        if self.is_on:
            nursery.start_soon(self._keep_writing, session, place)

    def add(self, entry: Entry) -> None:
        # The replica has yet to hear that a request was abandoned, and to say if it ever started it.
        entries = self._abandoned if entry.status in (499, 504) else self._entries
        if not entries:
            self._changes.notify()
        if len(self._lines) + len(entries) < _MAX_UNWRITTEN_LINES:
            entries.append(entry)
        if len(self._entries) == _FORMATTED_TOGETHER:
            self._lines += map(self._format, self._entries)
            self._entries.clear()

    def _has_unwritten(self) -> object:
        return self._lines or self._entries or self._abandoned

    async def _keep_writing(self, session: ClusterSession, place: int) -> None:
        address = session.endpoint.address
        assert address.witness is not None
        folder = await persistently(LogKeeperService.at(session.endpoint, address.witness).folder)
        max_size = session.settings.max_log_file_size
        await self._changes.wait_until(self._has_unwritten)
        # Each ingress of a node has its own file, so that none rotates a file under another.
        id = f"{address.node}-{place + 1}" if place else str(address.node)
        log = LogWriter(Path(folder), ACCESS_LOG_LABEL, id, max_size)
        try:
            while True:
                await self._changes.wait_until(self._has_unwritten)
                due = len(self._abandoned)
                await trio.sleep(_WRITE_INTERVAL_SECONDS)
                self._write(log, due)
        finally:
            self._write(log, len(self._abandoned))

    def _write(self, log: LogWriter, abandoned: int) -> None:
        lines = [*self._lines, *map(self._format, (*self._abandoned[:abandoned], *self._entries))]
        del self._lines[:], self._abandoned[:abandoned], self._entries[:]
        log.write("".join(lines).encode())

    def _format(self, entry: Entry) -> str:
        trip, seconds = entry.trip, entry.seconds
        queued = min(trip.seconds_queued, seconds)
        second, millisecond = divmod(int(entry.ended * 1000), 1000)
        fields = self._show_fields(
            entry.client and entry.client[:64],
            entry.protocol,
            entry.method[:32],
            entry.path[:_MAX_PATH_LENGTH],
            entry.route,
            entry.status,
            entry.deployment or None,
            trip.version or None,
            trip.channel and trip.channel.actor_id,
        )
        times = queued * 1000, (seconds - queued) * 1000
        return self._template % (_show_second(second), millisecond, entry.request_id, fields, *times)


@lru_cache(maxsize=2)
def _show_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@lru_cache(maxsize=1024)
def _as_json(*values: str | int | None) -> str:
    return json.dumps(dict(zip(_FIELDS, values, strict=True)))[1:-1]


@lru_cache(maxsize=1024)
def _as_text(*values: str | int | None) -> str:
    return " ".join([f"{name}={_as_word(value)}" for name, value in zip(_FIELDS, values, strict=True)])


@lru_cache(maxsize=1024)
def _as_word(value: str | int | None) -> str:
    """Quote any text that could pass for another field or another line."""
    text = "-" if value is None else str(value)
    return text if _WORD.fullmatch(text) else json.dumps(text)


access_log = AccessLog()
