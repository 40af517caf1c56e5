"""The promises of keyed actors, as checks of a history against the logs that the store holds at its end.

A key's log is the one order in which its turns can have happened, so no search for an order is needed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tests.simulation.history import Asked, Early, Ended, Event, Plan, Saw, Stored, digest_of


class Books:
    def __init__(self, history: list[Event]) -> None:
        self.history = history
        self.stored = {event.key: event for event in history if isinstance(event, Stored)}
        self.asked = {event.op: event for event in history if isinstance(event, Asked)}
        self.ended = {event.op: event for event in history if isinstance(event, Ended)}
        self.attempts: dict[str, list[Asked]] = defaultdict(list)
        """The operations that tried to write each entry. Only an idempotency key allows several."""
        for asked in self.asked.values():
            if asked.entry is not None:
                self.attempts[asked.entry].append(asked)
        self.positions = {
            (key, entry): position
            for key, stored in self.stored.items()
            for position, entry in enumerate(stored.log, start=1)
        }

    def plan_of(self, entry: str) -> Plan | None:
        return self.attempts[entry][0].plan if entry in self.attempts else None


def _unaudited(books: Books) -> Iterator[str]:
    for key in sorted({asked.key for asked in books.asked.values()} - books.stored.keys()):
        yield f"the key {key} could not be read from the store"


def _lost(books: Books) -> Iterator[str]:
    for saw in books.history:
        if isinstance(saw, Saw) and saw.wrote:
            asked = books.asked[saw.op]
            if (position := books.positions.get((asked.key, asked.entry))) != saw.length:
                place = "is not in its log" if position is None else f"is number {position}"
                yield f"{saw.op} heard that {asked.entry} is number {saw.length} of {asked.key}; it {place}"


def _not_linearizable(books: Books) -> Iterator[str]:
    longest, floors, begun = Counter(), {}, set()
    for event in books.history:
        if isinstance(event, Asked):
            floors[event.op] = floor = longest[event.key]
            position = books.positions.get((event.key, event.entry))
            if position is not None and event.entry not in begun and position <= floor:
                yield f"{event.entry} is number {position} of {event.key}, but began after {floor} were seen"
            begun.add(event.entry)
        elif isinstance(event, Saw):
            key = books.asked[event.op].key
            log = books.stored[key].log[: event.length]
            if len(log) < event.length or digest_of(log, len(log)) != event.digest:
                yield f"{event.op} saw {event.length} entries of {key}, in a state that its log never had"
            elif event.length < floors[event.op] and not event.wrote:
                yield f"{event.op} saw {event.length} entries of {key}, after {floors[event.op]} were seen"
            floors[event.op] = max(floors[event.op], event.length)
            longest[key] = max(longest[key], event.length)


def _repeated(books: Books) -> Iterator[str]:
    for key, stored in books.stored.items():
        for entry, count in Counter(stored.log).items():
            if count > 1:
                yield f"{entry} is in the log of {key} {count} times"


def _half_applied(books: Books) -> Iterator[str]:
    for key, stored in books.stored.items():
        if stored.finished != len(stored.log):
            yield f"{key} has kept the start of {len(stored.log)} turns, and the end of {stored.finished}"
        for entry in stored.log:
            if (plan := books.plan_of(entry)) is not None and (plan.fails or plan.hangs):
                yield f"{key} has kept {entry}, which {'raised' if plan.fails else 'was cancelled'}"


def _untruthful(books: Books) -> Iterator[str]:
    for entry, attempts in books.attempts.items():
        ends = [books.ended.get(asked.op) for asked in attempts]
        if (attempts[0].key, entry) in books.positions and all(end and not end.may_have_run for end in ends):
            yield f"{entry} was committed, and its caller was told: {ends[-1].detail}"


def _mistimed(books: Books) -> Iterator[str]:
    for early in books.history:
        if isinstance(early, Early):
            yield f"{early.entry} fired {early.seconds:g} s early"
    for key, stored in books.stored.items():
        waiting = {}
        for entry in stored.log:
            if (plan := books.plan_of(entry)) is not None:
                waiting |= {name: None if delay is None else entry for name, delay in plan.timers.items()}
            elif " timer " in entry:
                setter, _, name = entry.partition(" timer ")
                if waiting.pop(name, None) != setter:
                    yield f"{entry} committed at {key}, though it was replaced, cancelled or never set"
        yield from (f"{entry} timer {name} of {key} never fired" for name, entry in waiting.items() if entry)


def _misdelivered(books: Books) -> Iterator[str]:
    sent, received = defaultdict(list), defaultdict(list)
    for key, stored in books.stored.items():
        for entry in stored.log:
            if (plan := books.plan_of(entry)) is not None:
                for number, (receiver, _) in enumerate(plan.payments):
                    sent[key, receiver].append(f"{entry} payment {number}")
            elif " payment " in entry:
                received[books.attempts[entry.partition(" payment ")[0]][0].key, key].append(entry)
    for pair in sorted(sent.keys() | received.keys()):
        if sent[pair] != received[pair]:
            yield f"{pair[0]} posted {sent[pair]} to {pair[1]}, which committed {received[pair]}"
    if total := sum(stored.balance for stored in books.stored.values()):
        yield f"the balances add up to {total}"


_OF_THE_BOOKS = {
    "nothing acknowledged is lost": _lost,
    "turns are linearizable": _not_linearizable,
    "a turn commits once": _repeated,
    "a turn is all or nothing": _half_applied,
    "outcomes are true": _untruthful,
    "timers are kept": _mistimed,
    "posts are kept": _misdelivered,
}


def check_keyed(history: list[Event]) -> Iterator[tuple[str, str]]:
    """Yield the promise and the detail of each breach."""
    books = Books(history)
    checks = {"converged": _unaudited} if any(_unaudited(books)) else _OF_THE_BOOKS
    return ((promise, detail) for promise, find in checks.items() for detail in find(books))
