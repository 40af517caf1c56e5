"""Letting a replica with quick handlers hold more requests than its usual limit. No I/O and no clock."""

from collections import deque

MOST_HELD = 128
PACE_SECONDS = 0.025
"""Beyond its limit, a replica may hold about this many seconds of work, so queueing stays short."""


class AnswerPace:
    """Keeps the times of the latest answers, to tell how fast a replica is working."""

    def __init__(self, seconds: float = PACE_SECONDS) -> None:
        self._answers: deque[float] = deque(maxlen=MOST_HELD)
        self._seconds = seconds
        self.note_answer = self._answers.append

    def covers(self, count: float, now: float) -> bool:
        """Whether at least `count` requests were answered within the last `seconds`."""
        return count <= len(self._answers) and now - self._answers[-int(count)] < self._seconds

    def forget(self) -> None:
        self._answers.clear()
