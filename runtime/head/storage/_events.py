"""The cluster's recent events. The store keeps them for the next head, and a log file has a copy."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from actors.wire import ChangeNotifier
from runtime.base.logs._files import LogWriter
from runtime.services._observing import EVENTS_KEPT, Event, EventKind, EventLogService, Level
from runtime.store._head_records import encode_event

logger = logging.getLogger("runtime")

_KEPT_PER_SUBJECT = 200
_MAX_TEXT = 1000
_MAX_DETAIL = 4000


class Journal:
    """Adding an event never waits. The store's actor loads the earlier ones, and saves the new ones."""

    def __init__(self, folder: Path, max_file_size: int) -> None:
        self.events: list[Event] = []
        self.settled = 0
        """The last event that readers may see. A later one is not stored yet, so a successor could reuse its
        number. Events that the store refuses are shown all the same, since they say what is wrong with it."""
        self.changes = ChangeNotifier()
        self._counts: Counter[str] = Counter()
        self._saved: set[int] = set()
        self._is_loaded = False
        self._file = LogWriter(folder, "events", "", max_file_size)

    @property
    def latest(self) -> int:
        return self.events[-1].number if self.events else 0

    def add(self, level: Level, kind: EventKind, subject: str, text: str, detail: str, log: str = "") -> None:
        now = round(time.time(), 3)
        self._add(Event(0, now, level, kind, subject, text[:_MAX_TEXT], detail[-_MAX_DETAIL:], log))

    def load(self, stored: list[Event]) -> None:
        """Put the stored events before those that were added while the store opened."""
        self._saved = {each.number for each in stored}
        self.settled = max([self.settled, *self._saved])
        if not self._is_loaded:
            early, self.events, self._counts, self._is_loaded = self.events, [], Counter(), True
            for event in stored:
                self._keep(event)
            for event in early:
                self._add(event)
        self.changes.notify()

    async def wait_for_unsaved(self) -> tuple[list[Event], set[int]]:
        """Return the events that the store lacks, and the numbers of those that it can drop."""
        await self.changes.wait_until(lambda: self.events and self.latest not in self._saved)
        new = [each for each in self.events if each.number not in self._saved]
        return new, self._saved - {each.number for each in self.events}

    def note_saved(self, new: list[Event], forgotten: set[int]) -> None:
        self._saved = self._saved - forgotten | {each.number for each in new}
        self.settled = max(self.settled, new[-1].number)
        self.changes.notify()

    def note_unsavable(self) -> None:
        self.settled = self.latest
        self.changes.notify()

    async def wait_until_settled(self) -> None:
        latest = self.latest
        await self.changes.wait_until(lambda: self.settled >= latest)

    def _add(self, event: Event) -> None:
        self._keep(replace(event, number=self.latest + 1))
        if self._is_loaded:
            self._file.write_line(encode_event(self.events[-1]).decode())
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
    kind: EventKind, subject: str, text: str, *, level: Level = "info", detail: str = "", log: str = ""
) -> None:
    """Add an event to the journal and to the head's log. `text` is shown alone, so it names the subject."""
    logger.log(logging.getLevelNamesMapping()[level.upper()], "%s", text)
    if (journal := _journal.get()) is not None:
        journal.add(level, kind, subject, text, detail, log)


class EventLog(EventLogService, concurrency=1_000_000, grace=0):
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def read(self, after: int, wait: bool) -> list[Event]:
        journal = self._journal
        await journal.wait_until_settled()
        if after > journal.latest:
            after = 0  # The reader's position is from a log that this head has lost.
        await journal.changes.wait_until(lambda: journal.settled > after or not wait)
        return [event for event in journal.events if after < event.number <= journal.settled]
