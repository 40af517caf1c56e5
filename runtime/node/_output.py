"""Copying a worker's stdout and stderr to its log file, and to the client that owns the worker."""

from collections import deque
from collections.abc import Callable

import trio

import actors
from actors.wire import ChangeNotifier
from runtime.base.logs._files import LogWriter
from runtime.base.logs._lines import LineSplitter, ProgressThinner
from runtime.services._console import ConsoleService, Line

_MAX_UNSENT_LINES = 10_000
_LINES_PER_CALL = 500


class Output:
    """Never slows the worker: a slow client loses lines and is told so, and the log file has them all."""

    def __init__(self, label: str, log: LogWriter, console: ConsoleService | None) -> None:
        self.interceptors: set[Callable[[str], bool]] = set()
        """Functions that see each line of stderr, and return True to keep it from the client."""
        self._label = label
        self._log = log
        self._console = console
        self._unsent: deque[Line] = deque()
        self._dropped = 0
        self._sending = False
        self.last_errors: deque[str] = deque(maxlen=40)
        self._changes = ChangeNotifier()

    async def read(self, stream: trio.abc.ReceiveStream, is_error: bool) -> None:
        splitter, bars = LineSplitter(), ProgressThinner()
        async for data in stream:
            self._log.write(data)
            self._add(bars.thin(splitter.feed(data), trio.current_time()), is_error)
        self._add(bars.finish(splitter.finish()), is_error)

    def add_own_line(self, line: str) -> None:
        """Add a line from the node agent, as if the worker had written it to stderr."""
        self._log.write_line(line)
        self._add([line], True)

    async def forward(self) -> None:
        while self._console is not None:
            await self._changes.wait_until(lambda: self._unsent)
            lines = [self._unsent.popleft() for _ in range(min(len(self._unsent), _LINES_PER_CALL))]
            if self._dropped:
                lines.append(Line(f"... {self._dropped} lines are only in {self._log.path}", True))
            self._dropped, self._sending = 0, True
            try:
                await self._console.show(self._label, lines)
            except actors.ActorDied:
                self._console = None
            except actors.ActorError:
                self._dropped += len(lines)
            self._sending = False
            self._changes.notify()

    async def wait_forwarded(self) -> None:
        await self._changes.wait_until(lambda: self._console is None or not (self._unsent or self._sending))

    def _add(self, lines: list[str], is_error: bool) -> None:
        if is_error:
            lines = [line for line in lines if not sum(takes(line) for takes in self.interceptors)]
            self.last_errors.extend(lines)
        if self._console is not None:
            room = _MAX_UNSENT_LINES - len(self._unsent)
            self._unsent.extend(Line(line, is_error) for line in lines[:room])
            self._dropped += len(lines[room:])
            self._changes.notify()
