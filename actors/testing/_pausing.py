"""Stopping a simulated process's tasks where they stand, as SIGSTOP does."""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import trio
from trio.lowlevel import Abort, Task


class PauseSwitch:
    """Pauses the tasks that were started under `governing`, and their descendants."""

    def __init__(self) -> None:
        self.paused = False
        self._held: list[tuple[Task, Any]] = []

    @contextmanager
    def governing(self) -> Iterator[None]:
        trio.lowlevel.add_instrument(_INSTRUMENT)
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def pause(self) -> None:
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        held, self._held = self._held, []
        for task, awakening in held:
            trio.lowlevel.reschedule(task, awakening)

    def hold(self, awakening: Any) -> Any:
        """Keep what the current task was woken with, and return the message that puts it back to sleep."""
        self._held.append((trio.lowlevel.current_task(), awakening))
        sleep = trio.lowlevel.wait_task_rescheduled(lambda _: Abort.FAILED)  # noqa: ASYNC105
        return sleep.send(None)


_current: ContextVar[PauseSwitch | None] = ContextVar("switch", default=None)


class _PausableCoroutine:
    """Wraps a task's coroutine, and puts the task back to sleep while its switch is paused."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], switch: PauseSwitch) -> None:
        self._coroutine = coroutine
        self._switch = switch

    def send(self, awakening: Any) -> Any:
        return self._switch.hold(awakening) if self._switch.paused else self._coroutine.send(awakening)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)


class _PauseInstrument(trio.abc.Instrument):
    def task_spawned(self, task: Task) -> None:
        if (switch := task.context.get(_current)) is not None:
            task.coro = cast(Any, _PausableCoroutine(task.coro, switch))


_INSTRUMENT = _PauseInstrument()
