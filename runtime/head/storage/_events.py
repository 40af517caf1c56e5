"""The cluster's recent events. They are also written to a log file, so they survive a head restart."""

import contextlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path

from actors.wire import ChangeNotifier
from runtime.base.logs._files import LogWriter, open_log
from runtime.services._observing import EVENTS_KEPT, Event, EventKind, EventLogService, Level

logger = logging.getLogger("runtime")

_KEPT_PER_SUBJECT = 200
_MAX_TEXT = 1000
_MAX_DETAIL = 4000


class Journal:
    def __init__(self, folder: Path, max_file_size: int) -> None:
        self.events: list[Event] = []
        self._counts: Counter[str] = Counter()
        self.changes = ChangeNotifier()
        self._file = LogWriter(folder, "events", "", max_file_size)
        with contextlib.suppress(OSError), open_log(self._file.path) as log:
            offset = log.offset_of_last(EVENTS_KEPT)
            written = log.read(offset, log.end - offset)
            for line in written.splitlines():
                with contextlib.suppress(ValueError, TypeError):
                    self._keep(Event(**json.loads(line)))
            if written and not written.endswith(b"\n"):
                self._file.write(b"\n")

    @property
    def latest(self) -> int:
        return self.events[-1].number if self.events else 0

    def add(self, level: Level, kind: EventKind, subject: str, text: str, detail: str) -> None:
        number, now = self.latest + 1, round(time.time(), 3)
        self._keep(Event(number, now, level, kind, subject, text[:_MAX_TEXT], detail[-_MAX_DETAIL:]))
        self._file.write_line(json.dumps(asdict(self.events[-1])))
        self.changes.notify()

    def _keep(self, event: Event) -> None:
        self.events.append(event)
        self._counts[event.subject] += 1
        if self._counts[event.subject] > _KEPT_PER_SUBJECT:
            # One crash loop must not push out the event that explains its cause.
            self._forget(next(n for n, each in enumerate(self.events) if each.subject == event.subject))
        elif len(self.events) > EVENTS_KEPT:
            self._forget(0)

    def _forget(self, index: int) -> None:
        subject = self.events.pop(index).subject
        self._counts[subject] -= 1
        if not self._counts[subject]:
            del self._counts[subject]


_journal: ContextVar[Journal | None] = ContextVar("journal", default=None)


@contextlib.contextmanager
def use_journal(journal: Journal) -> Iterator[Journal]:
    """Make the actors that are spawned in the block record their events in `journal`."""
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)


def record_event(
    kind: EventKind, subject: str, text: str, *, level: Level = "info", detail: str = ""
) -> None:
    """Add an event to the journal and to the head's log. `text` is shown alone, so it names the subject."""
    logger.log(logging.getLevelNamesMapping()[level.upper()], "%s", text)
    if (journal := _journal.get()) is not None:
        journal.add(level, kind, subject, text, detail)


class EventLog(EventLogService, concurrency=1_000_000, grace=0):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def read(self, after: int, wait: bool) -> list[Event]:
        journal = self._journal
        if after > journal.latest:
            after = 0  # The reader's position is from a log that this head has lost.
        await journal.changes.wait_until(lambda: journal.latest > after or not wait)
        return [event for event in journal.events if event.number > after]
