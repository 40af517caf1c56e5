"""The access log: one line for each request from outside.

It is a file of its own, so that busy traffic does not rotate the ingress's errors away. Lines are put
together by hand and written in batches, because `logging` would cost a quarter of the requests a second.
"""

import os
import time
from dataclasses import dataclass
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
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
_TEXT = (
    "%s request_id=%s client=%s protocol=%s method=%s path=%s route=%s status=%d "
    "deployment=%s version=%s replica=%s queued_ms=%.1f running_ms=%.1f\n"
)
_JSON = (
    '{"time": "%s", "level": "INFO", "logger": "runtime.access", "message": "request", "request_id": "%s", '
    '"client": %s, "protocol": "%s", "method": %s, "path": %s, "route": %s, "status": %d, '
    '"deployment": %s, "version": %s, "replica": %s, "queued_ms": %.1f, "running_ms": %.1f, '
)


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
        self._abandoned: list[Entry] = []
        self._template, self._show = _TEXT, _as_word
        self._changes = wire.ChangeNotifier()

    def start(self, session: ClusterSession, nursery: trio.Nursery) -> None:
        """Start the log, if the cluster's settings ask for one."""
        self.is_on = session.settings.access_log
        if session.settings.json_logs:
            source = f'"actor": "Ingress", "node": "{session.endpoint.address.node}", "pid": {os.getpid()}'
            self._template, self._show = _JSON + source + "}\n", _as_json
        if self.is_on:
            nursery.start_soon(self._keep_writing, session)

    def add(self, entry: Entry) -> None:
        if len(self._lines) + len(self._abandoned) >= _MAX_UNWRITTEN_LINES:
            return
        if entry.status in (499, 504):
            # The replica has yet to hear of the cancellation, and to say if it ever started the request.
            self._abandoned.append(entry)
        else:
            self._lines.append(self._format(entry))
        self._changes.notify()

    async def _keep_writing(self, session: ClusterSession) -> None:
        address = session.endpoint.address
        assert address.witness is not None
        folder = await persistently(LogKeeperService.at(session.endpoint, address.witness).folder)
        max_size = session.settings.max_log_file_size
        await self._changes.wait_until(lambda: self._lines or self._abandoned)
        log = LogWriter(Path(folder), ACCESS_LOG_LABEL, str(address.node), max_size)
        try:
            while True:
                await self._changes.wait_until(lambda: self._lines or self._abandoned)
                due = len(self._abandoned)
                await trio.sleep(_WRITE_INTERVAL_SECONDS)
                self._write(log, due)
        finally:
            self._write(log, len(self._abandoned))

    def _write(self, log: LogWriter, abandoned: int) -> None:
        lines, self._lines = [*map(self._format, self._abandoned[:abandoned]), *self._lines], []
        del self._abandoned[:abandoned]
        log.write("".join(lines).encode())

    def _format(self, entry: Entry) -> str:
        show, trip = self._show, entry.trip
        queued = min(trip.seconds_queued, entry.seconds)
        second = int(entry.ended)
        return self._template % (
            f"{_show_second(second)}.{int((entry.ended - second) * 1000):03}+00:00",
            entry.request_id,
            show(entry.client and entry.client[:64]),
            entry.protocol,
            show(entry.method[:32]),
            quote(entry.path[:_MAX_PATH_LENGTH]),
            show(entry.route),
            entry.status,
            show(entry.deployment),
            show(trip.version),
            show(trip.channel and trip.channel.actor_id),
            queued * 1000,
            (entry.seconds - queued) * 1000,
        )


@lru_cache(maxsize=2)
def _show_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


@lru_cache(maxsize=1024)
def _as_json(text: str | None) -> str:
    return quote(text) if text else "null"


@lru_cache(maxsize=1024)
def _as_word(text: str | None) -> str:
    """Quote any text that could pass for another field or another line."""
    return (
        "-"
        if not text
        else text
        if wire.REQUEST_ID_PATTERN.fullmatch(text) and "=" not in text
        else quote(text)
    )


access_log = AccessLog()
