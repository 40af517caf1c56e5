"""Counting the consecutive failures of something that is restarted. No I/O and no clock."""

import random

from actors.wire import restart_backoff

HEALTHY_AFTER_SECONDS = 10.0
"""An incarnation that runs this long ends the run of failures."""


class FailureRun:
    def __init__(self) -> None:
        self.length = 0

    def note(self, seconds_run: float, random: random.Random) -> float:
        """Count one more failure, and return how long to wait before the next start."""
        self.length = 1 if seconds_run >= HEALTHY_AFTER_SECONDS else self.length + 1
        return restart_backoff(self.length - 1, random)
