"""What is known of one actor across its incarnations."""

from abc import ABC, abstractmethod

from actors._base.addresses import Location
from actors._base.causes import Cause, Killed, NodeLost, Stopped
from actors._base.changes import ChangeNotifier
from actors._base.meters import metered_name, meters
from actors._base.quick_dataclass import dataclass

_DEATHS_KEPT = 16


@dataclass(frozen=True)
class ActorSummary:
    """One line of a supervision tree."""

    id: str
    label: str
    parent: str | None
    state: str
    incarnation: int
    restarts: int
    last_death: str | None
    location: Location | None


class ActorRecord(ABC):
    """The source of truth about where an actor is and how it died. A subclass knows how to end it."""

    def __init__(self, id: str, label: str, ancestors: tuple[str, ...], incarnation: int) -> None:
        self.id = id
        self.label = label
        self.ancestors = ancestors
        self.first_incarnation = incarnation + 1
        self.incarnation = incarnation
        """The number of the latest incarnation, whether it is starting, running or dead."""
        self.alive = False
        self.location: Location | None = None
        self.deaths: dict[int, Cause] = {}
        self.ending: Cause | None = None
        """Set as soon as it is known that no further incarnation will start."""
        self.changes = ChangeNotifier()

    @abstractmethod
    def halt(self, cause: Cause) -> None:
        """End the living incarnation: gracefully if `cause` is `Stopped`, otherwise at once."""

    @property
    def last_death(self) -> Cause | None:
        return next(reversed(self.deaths.values()), None)

    @property
    def state(self) -> str:
        if self.ending is not None:
            return "stopping" if self.alive else "dead"
        return "running" if self.location else "restarting" if self.deaths else "starting"

    def summarize(self) -> ActorSummary:
        return ActorSummary(
            id=self.id,
            label=self.label,
            parent=self.ancestors[-1] if self.ancestors else None,
            state=self.state,
            incarnation=self.incarnation,
            restarts=max(0, self.incarnation - self.first_incarnation),
            last_death=None if self.last_death is None else str(self.last_death),
            location=self.location,
        )

    def begin(self) -> None:
        if self.deaths:
            meters.count("restarts", metered_name(self.label, self.id))
        self.incarnation += 1
        self.alive = True

    def started(self, location: Location) -> None:
        self.location = location
        self.changes.notify()

    def died(self, cause: Cause) -> None:
        self.alive = False
        self.location = None
        self.deaths[self.incarnation] = cause
        if not (isinstance(cause, Stopped) or (isinstance(cause, NodeLost) and cause.drained)):
            meters.count("deaths", metered_name(self.label, self.id), type(cause).__name__)
        self.deaths.pop(self.incarnation - _DEATHS_KEPT, None)
        self.changes.notify()

    def end(self, cause: Cause) -> None:
        """Rule out further incarnations, and halt the living one."""
        self.ending = self.ending or cause
        if self.alive:
            self.halt(cause)
        self.changes.notify()

    async def locate(self, after: int) -> Location | Cause:
        """Wait for an incarnation later than `after` to run; or return why none will."""
        await self.changes.wait_until(lambda: self.ending or (self.location and self.incarnation > after))
        found = self.ending or self.location
        assert found is not None
        return found

    async def wait_dead(self, incarnation: int | None) -> Cause:
        number = self.incarnation if incarnation is None else incarnation
        await self.changes.wait_until(
            lambda: number < self.incarnation or (not self.alive and (number in self.deaths or self.ending))
        )
        # If that death has been forgotten, report the oldest one that is remembered.
        fallback = next(iter(self.deaths.values()), None) if number < self.incarnation else self.ending
        return self.deaths.get(number) or fallback or Killed()

    async def stop(self, wait: bool) -> None:
        self.end(Stopped())
        if wait:
            await self.changes.wait_until(lambda: not self.alive)

    async def kill(self, incarnation: int | None) -> Cause:
        """Kill that incarnation and wait for its death. None means whichever is alive."""
        if self.alive and incarnation in (None, self.incarnation):
            self.halt(Killed())
        return await self.wait_dead(incarnation)
