"""When a node that cannot start workers is set aside, probed and taken back. No I/O and no clock."""

import math

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 10.0
_PASSES_NEEDED = 2
_FORGET_SECONDS = 60.0


class NodeHealth:
    """The pause between probes doubles with each failure. A node that soon relapses keeps its long pause."""

    def __init__(self) -> None:
        self.problem: str | None = None
        """Why the node is set aside, if it is."""
        self.next_probe = math.inf
        self._pause = _FIRST_PAUSE_SECONDS
        self._passes = 0
        self._taken_back_at = -math.inf

    def start_failed(self, problem: str, now: float) -> bool:
        """Note a start that failed because of the node, and return whether that sets the node aside."""
        is_news = self.problem is None
        self.problem, self._passes = problem, 0
        if is_news:
            is_relapse = now < self._taken_back_at + _FORGET_SECONDS
            self._pause = self._longer_pause() if is_relapse else _FIRST_PAUSE_SECONDS
            self.next_probe = now + self._pause
        return is_news

    def probed(self, problem: str | None, now: float) -> bool:
        """Note what a probe found, and return whether that takes the node back."""
        if problem is None:
            self._passes += 1
        else:
            self.problem, self._passes, self._pause = problem, 0, self._longer_pause()
        self.next_probe = now + self._pause
        if self._passes >= _PASSES_NEEDED:
            self.problem, self.next_probe, self._taken_back_at = None, math.inf, now
        return self.problem is None

    def _longer_pause(self) -> float:
        return min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
