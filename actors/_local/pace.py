"""Letting a replica with quick handlers hold more requests than its usual limit. No I/O and no clock."""

from collections import deque

MOST_HELD = 128
PACE_SECONDS = 0.025
"""What a replica may hold beyond its limit is about this much work, so little is stuck behind it."""


class AnswerPace:
    """The times of the latest answers."""

    __slots__ = ("_answers", "_seconds", "note_answer")

    def __init__(self, seconds: float = PACE_SECONDS) -> None:
        self._answers: deque[float] = deque(maxlen=MOST_HELD)
        self._seconds = seconds
        self.note_answer = self._answers.append

    def covers(self, count: float, now: float) -> bool:
        """Whether it has only just answered as many requests as this."""
        return count <= len(self._answers) and now - self._answers[-int(count)] < self._seconds

    def forget(self) -> None:
        self._answers.clear()
