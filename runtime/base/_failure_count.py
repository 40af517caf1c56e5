"""Counting the consecutive failures of something that is tried again. No I/O and no clock."""

from actors.basics import dataclass

_HEALTHY_AFTER_SECONDS = 10.0


@dataclass
class FailureCount:
    count: int = 0

    @property
    def earlier(self) -> int:
        """The number of failures before the latest one, which sets how long to back off."""
        return max(0, self.count - 1)

    def add(self, count_at_start: int | None = None) -> None:
        """Count a failure. Attempts that began at the same `count_at_start` and all failed count once."""
        if count_at_start is None or count_at_start >= self.count:
            self.count += 1

    def add_death(self, seconds_run: float) -> None:
        """Count the death of a process. If the process had run for a while, the count starts again at 1."""
        self.count = 1 if seconds_run >= _HEALTHY_AFTER_SECONDS else self.count + 1

    def reset(self) -> None:
        self.count = 0
