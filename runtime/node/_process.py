"""One worker process, as its node agent sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import actors
from actors import Cause, Stopped, wire
from actors.wire import Endpoint, Location
from runtime.base._secrets import hide_values
from runtime.base._settings import Settings
from runtime.base._waiting import forward_changes, persistently
from runtime.base.logs._files import LogWriter
from runtime.model._specs import Assignment, Exit
from runtime.node._output import Output
from runtime.node.fork._client import Launcher
from runtime.node.fork._process import ForkedProcess
from runtime.services._console import ConsoleService
from runtime.services._worker import (
    BOOT,
    MEMORY_SIZE,
    WorkerBoot,
    WorkerService,
    read_pulse,
    stall_timeout_of,
)

_CANCEL_SECONDS = 1.0
"""How long a cancelled actor has to clean up before its process is killed."""
_LAST_REPLIES_SECONDS = 10.0
"""How long a worker whose actor has ended has to deliver its last replies."""


class WorkerProcess:
    def __init__(self, assignment: Assignment, endpoint: Endpoint, settings: Settings, is_own: bool) -> None:
        self.id = assignment.worker
        self.is_own = is_own
        self.assignment = assignment
        self.location: Location | None = None
        self.notice: wire.DeathNotice | None = None
        """Set as soon as the process is dead."""
        self.replies = wire.KeptReplies()
        self.exit: Exit | None = None
        """Set once the process is dead and its output has been forwarded."""
        self.changes = wire.ChangeNotifier()
        self._start_timeout = assignment.spec.program.start_timeout or settings.start_timeout
        self._stall_timeout = stall_timeout_of(assignment.spec, settings)
        self._kill_scope = trio.CancelScope()
        """When this is cancelled, the process is killed."""
        self._endpoint = endpoint
        self._settings = settings
        self.process: ForkedProcess | None = None
        self.output: Output | None = None
        self.halting: Cause | None = None
        self.pulsed = False
        """Once the process is dead, whether it had got as far as the user's code."""
        self._reported: Exit | None = None
        self._pulse = (-1, 0.0)
        self._pulse_wanted = trio.Event()
        self._children_stop_by = -math.inf

    @property
    def pid(self) -> int | None:
        return self.process.pid if self.process and self.notice is None else None

    def started(self, location: Location) -> None:
        self.location = location
        if self.halting is None:
            self._kill_scope.deadline = math.inf
        self.changes.notify()

    def ended(self, exit: Exit) -> None:
        self._reported = self._without_secrets(exit)
        self._kill_scope.relative_deadline = _LAST_REPLIES_SECONDS

    def halt(self, cause: Cause) -> None:
        """Ask the actor to end, and kill the process if it does not in time."""
        graceful = isinstance(cause, Stopped)
        overrides_a_stop = isinstance(self.halting, Stopped) and not graceful
        if self._reported is not None or (self.halting is not None and not overrides_a_stop):
            return
        self.halting = cause
        deadline = trio.current_time()
        if self.location:
            deadline = self._end_of_grace() if graceful else deadline + _CANCEL_SECONDS
        self._kill_scope.deadline = min(self._kill_scope.deadline, deadline)
        self.changes.notify()

    def wait_for_children(self, seconds: float) -> None:
        """Put off the kill that ends a slow stop, because the actor's children have graces of their own."""
        self._children_stop_by = trio.current_time() + seconds
        if isinstance(self.halting, Stopped) and self._reported is None:
            self._kill_scope.deadline = max(self._kill_scope.deadline, self._end_of_grace())

    def _end_of_grace(self) -> float:
        start, spec = max(trio.current_time(), self._children_stop_by), self.assignment.spec
        return start + spec.program.grace + spec.teardown_grace + _CANCEL_SECONDS

    def kill(self, cause: Cause) -> None:
        """Kill the process at once, without giving the actor time to clean up."""
        self.halt(cause)
        self._kill_scope.cancel()

    def finish(self, exit: Exit) -> None:
        self.notice = self.notice or wire.DeathNotice(exit.cause)
        self.exit = self.exit or self._without_secrets(exit)
        self.changes.notify()

    def _without_secrets(self, exit: Exit) -> Exit:
        """Hide the values of `env_vars`, because an exit is shown in errors, the status and the logs."""
        env = self.assignment.spec.program.env
        if env is None or not env.variables or exit.env_failure is not None:
            return exit
        hide = partial(hide_values, secrets=env.variables.values())
        cause, error = exit.cause, exit.error
        if isinstance(cause, actors.Crashed):
            cause = replace(cause, message=hide(cause.message), traceback=hide(cause.traceback))
        if error is not None and hide(text := error.decode(errors="replace")) != text:
            error = None
        return replace(exit, cause=cause, error=error, stderr=hide(exit.stderr))

    def status_of(self, abandoned: list[tuple[int, int]]) -> wire.ProcessStatus:
        """Return whether the worker is dead or stalled. Halt it if it is stuck on an abandoned call."""
        if self.notice is not None or self.process is None:
            return self.notice
        now, pulse = trio.current_time(), read_pulse(self.process.memory)
        self._pulse_wanted.set()
        if pulse != self._pulse[0]:
            self._pulse = pulse, now
        seconds_stalled = now - self._pulse[1]
        if seconds_stalled >= self._stall_timeout and abandoned:
            started = wire.StartedCallsSnapshot.read(self.process.memory)
            if any(started.highest.get(key, 0) >= call for key, call in abandoned):
                self.halt(actors.Stalled())
        return "stalled" if seconds_stalled >= self._settings.heartbeat_interval else None

    async def run(
        self,
        launcher: Launcher,
        boot: WorkerBoot,
        logs: Path,
        fds: Sequence[int],
        is_alone: Callable[[], bool],
    ) -> None:
        spec = self.assignment.spec
        console = ConsoleService.at(self._endpoint, spec.console) if spec.console else None
        log = LogWriter(
            logs, spec.label, spec.id, self._settings.max_log_file_size, spec.program.code.qualname
        )
        self.output = output = Output(spec.label, log, console)
        self.process = process = await launcher.launch(BOOT.encode(boot), memory_size=MEMORY_SIZE, fds=fds)
        if is_alone():  # When many start at once, a spare would only take their CPU time.
            launcher.expect_another(MEMORY_SIZE)
        # The start timeout begins only now, so that building the environment does not count towards it.
        self._kill_scope.deadline = min(self._kill_scope.deadline, trio.current_time() + self._start_timeout)
        try:
            async with actors.open_background() as nursery:
                nursery.start_soon(output.forward)
                nursery.start_soon(self._ask_for_pulses)
                ask = partial(self._ask_to_halt, nursery)
                nursery.start_soon(forward_changes, self.changes, lambda: self.location and self.halting, ask)
                async with wire.open_nursery() as readers:
                    readers.start_soon(output.read, process.stdout, False)
                    readers.start_soon(output.read, process.stderr, True)
                    cause = await self._wait_dead(process)
                    self.pulsed = bool(read_pulse(process.memory))
                    self.replies = wire.KeptReplies.read(process.memory)
                    self.notice = wire.DeathNotice(cause, wire.StartedCallsSnapshot.read(process.memory))
                    self.changes.notify()
                    # A subprocess of the worker may still hold the pipes open.
                    readers.cancel_scope.relative_deadline = 0.5
                was_killed = (
                    isinstance(cause, Stopped) and self._reported is None and self.location is not None
                )
                if was_killed:
                    self._log_cut(output)
                elif isinstance(cause, Stopped):
                    log.discard_if_empty()
                else:
                    if self.location is None and isinstance(cause, actors.Crashed) and cause.traceback:
                        # The worker does not log a failed start itself.
                        log.write_line(cause.traceback.rstrip())
                    log.write_line(f"--- incarnation {self.assignment.incarnation} died: {cause}")
                with trio.move_on_after(1):
                    await output.wait_forwarded()
            exit = self._reported or Exit(cause, was_cut=was_killed)
            exit = Exit(cause, exit.error, "\n".join(output.last_errors), was_cut=exit.was_cut)
            self.finish(replace(exit, failed_early=not (self.pulsed or self.halting)))
        finally:
            self.pulsed |= self.notice is None
            self.process = None
            await process.aclose()

    def _log_cut(self, output: Output) -> None:
        spec = self.assignment.spec
        if not spec.program.class_name.startswith("runtime."):
            output.add_own_line(
                f"{spec.label} did not stop within its grace of {spec.program.grace:g} s, so its process was "
                "killed before its teardown had finished"
            )

    async def _wait_dead(self, process: ForkedProcess) -> Cause:
        with self._kill_scope:
            await process.wait()
        if self._kill_scope.cancelled_caught:
            process.kill()
        code = await process.wait()
        if self._reported is not None:
            return self._reported.cause
        if self._kill_scope.cancelled_caught:
            too_slow = actors.Crashed("TimeoutError", f"it was not ready within {self._start_timeout:g} s")
            return self.halting or too_slow
        if process.out_of_memory:
            return actors.OutOfMemory()
        return actors.ProcessExited(signal=-code) if code < 0 else actors.ProcessExited(code=code)

    async def _ask_for_pulses(self) -> None:
        while True:
            await self._pulse_wanted.wait()
            # Most questions are about a worker that has just died, and there is no use in calling that.
            await wire.tick(self._settings.heartbeat_interval / 2)
            await self.changes.wait_until(lambda: self.location and self.notice is None)
            assert self.location is not None and self.location.address is not None
            self._pulse_wanted = trio.Event()
            await persistently(WorkerService.at(self._endpoint, self.location.address).pulse)

    async def _ask_to_halt(self, nursery: trio.Nursery, cause: Cause) -> None:
        assert self.process is not None and self.location is not None and self.location.address is not None
        if cause == actors.Stalled():
            self.process.dump_stack()
        worker = WorkerService.at(self._endpoint, self.location.address)
        # A lost request would skip the actor's teardown, so retry it. A new task lets a kill overtake it.
        nursery.start_soon(partial(persistently, worker.halt, cause))
