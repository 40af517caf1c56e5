"""Restarting the daemons that `runtime start` has left in the background.

A restart is a fork, so it imports nothing, and has the variables and the release of the first start. The
specs have secrets, and stay in this process's memory. Its record in the home has only each daemon's state.
"""

import contextlib
import os
import random
import select
import signal
import time
from dataclasses import field, replace

from actors.basics import dataclass
from actors.wire import restart_backoff
from runtime.base._failure_count import FailureCount
from runtime.base._home import Home
from runtime.base._platform import set_process_name
from runtime.base._settings import ConfigError
from runtime.launch._children import STOP_SIGNALS, Child, Children
from runtime.launch._starter import log_of, show_exit
from runtime.launch._supervised import RETRY_NOW, Supervised, describe
from runtime.model._daemons import HeadSpec, NodeSpec, Ready, Supervision, frame, unframe

MAX_FAILED_STARTS = 30
"""With the backoff, the supervisor gives up after about ten minutes."""
_MAX_BACKOFF_SECONDS = 30.0


@dataclass
class Restarts:
    """When one daemon is started again. No I/O and no clock."""

    failed_starts: int = 0
    _failures: FailureCount = field(default_factory=FailureCount)

    def delay_after(self, seconds_ready: float | None) -> float | None:
        """Count a death, or with None a start that failed. Return the backoff, or None to give up."""
        self.failed_starts = self.failed_starts + 1 if seconds_ready is None else 0
        self._failures.add_death(seconds_ready or 0.0)
        if self.failed_starts >= MAX_FAILED_STARTS:
            return None
        return restart_backoff(self._failures.earlier, random.Random(), _MAX_BACKOFF_SECONDS)


@dataclass
class _Daemon:
    role: str
    spec: HeadSpec | NodeSpec
    child: Child | None
    """None during a backoff."""
    ready_at: float | None
    due: float = 0.0
    answers: int | None = None
    """The pipe on which a starting child says whether it is ready."""
    problem: str = ""
    died_at: float = 0.0
    restarts: Restarts = field(default_factory=Restarts)

    @property
    def state(self) -> Supervised:
        pid = self.child.pid if self.child and self.ready_at is not None else 0
        is_stopping = self.child is not None and self.child.was_told_to_stop
        is_joined = isinstance(self.spec, NodeSpec) and not self.spec.beside_head
        return Supervised(
            pid, is_stopping, is_joined, self.restarts.failed_starts, self.problem, self.died_at
        )


class Supervisor:
    def __init__(self, supervision: Supervision, children: Children, forked: dict[str, Child]) -> None:
        now = time.monotonic()
        self._daemons = [_Daemon(role, spec, forked[role], now) for role, spec in supervision.specs.items()]
        self._options = supervision.options
        self._children = children
        self._home = Home(self._daemons[0].spec.home)
        self._record = self._home.new_record("supervisor")
        self._published = self._details()
        self._signals: set[int] = set()

    def run(self) -> str | None:
        """Supervise until there is nothing left to restart. In a forked child, return the role to run."""
        set_process_name("runtime-restart")
        for number in RETRY_NOW, *STOP_SIGNALS:
            signal.signal(number, lambda number, _: self._signals.add(number))
        self._record.write(self._published)
        while self._signals.isdisjoint(STOP_SIGNALS):
            self._children.reap()
            if is_urged := RETRY_NOW in self._signals:
                self._signals.remove(RETRY_NOW)
            for daemon in list(self._daemons):
                self._read_answer(daemon)
                if daemon.child is not None and daemon.child.returncode is not None:
                    self._note_exit(daemon, daemon.child)
            # Without the record, `runtime stop` could not find us. It is gone if the home has been deleted.
            if not self._daemons or not os.path.exists(self._record.file):
                break
            for daemon in self._daemons:
                is_due = daemon.child is None and (is_urged or daemon.due <= time.monotonic())
                if is_due and self._restart(daemon):
                    return daemon.role
            self._publish()
            self._wait()
        self._end()
        return None

    def _wait(self) -> None:
        fds = [each.answers for each in self._daemons if each.answers is not None]
        delays = [max(0.0, each.due - time.monotonic()) for each in self._daemons if each.child is None]
        if not self._signals and self._daemons:
            select.select([self._children.wakeup, *fds], [], [], min(delays, default=None))

    def _read_answer(self, daemon: _Daemon) -> None:
        if daemon.answers is None or not select.select([daemon.answers], [], [], 0)[0]:
            return
        answer = unframe(os.read(daemon.answers, 65536), Ready | str)
        os.close(daemon.answers)
        daemon.answers = None
        if not isinstance(answer, Ready):
            daemon.problem = answer or ""
        elif answer.wants_restart:
            daemon.ready_at, daemon.problem = time.monotonic(), ""
        else:
            self._daemons.remove(daemon)

    def _note_exit(self, daemon: _Daemon, child: Child) -> None:
        assert child.returncode is not None
        if child.was_told_to_stop or daemon not in self._daemons:
            self._daemons = [each for each in self._daemons if each is not daemon]
            return
        if daemon.answers is not None:
            os.close(daemon.answers)
        exit, ready_at = show_exit(child.returncode), daemon.ready_at
        daemon.child = daemon.ready_at = daemon.answers = None
        if ready_at is None:
            daemon.problem = daemon.problem or f"it ended as it started ({exit})"
            self._back_off(daemon, None, f"did not start: {daemon.problem}")
        else:
            daemon.spec, daemon.died_at = replace(daemon.spec, last_exit=exit), time.time()
            self._back_off(daemon, time.monotonic() - ready_at, f"(pid {child.pid}) died ({exit})")

    def _back_off(self, daemon: _Daemon, seconds_ready: float | None, what: str) -> None:
        if (delay := daemon.restarts.delay_after(seconds_ready)) is None:
            self._daemons = [each for each in self._daemons if each is not daemon]
            plan = f"giving up after {MAX_FAILED_STARTS} tries; mend that, and run `runtime start`"
        else:
            daemon.due, plan = time.monotonic() + delay, f"starting it again in {delay:.1f} s"
        line = f"{time.strftime('%F %T')} ERROR supervisor {os.getpid()}: the {daemon.role} {what}; {plan}\n"
        if os.path.exists(self._record.file):
            with contextlib.suppress(OSError, ConfigError), log_of(daemon.role, self._home).open("a") as log:
                log.write(line)

    def _restart(self, daemon: _Daemon) -> bool:
        """Fork the daemon again, and return True in the child."""
        daemon.spec = replace(daemon.spec, restarts=daemon.spec.restarts + 1)
        try:
            with contextlib.ExitStack() as stack:
                log = stack.enter_context(log_of(daemon.role, self._home).open("ab"))
                stdin, specs = _open_pipe(stack)
                answers, stdout = _open_pipe(stack)
                if (child := self._children.fork(stdin, stdout, log.fileno())) is None:
                    self._close_in_child()
                    return True
                daemon.child, daemon.problem = child, ""
                daemon.answers, own_specs = os.dup(answers), os.dup(specs)
        except (OSError, ConfigError) as error:
            daemon.problem = str(error)
            self._back_off(daemon, None, f"did not start: {error}")
            return False
        with contextlib.suppress(BrokenPipeError), open(own_specs, "wb") as pipe:
            pipe.write(frame(daemon.spec))
        return False

    def _close_in_child(self) -> None:
        self._record.close()
        signal.signal(RETRY_NOW, signal.SIG_DFL)
        for each in self._daemons:
            if each.answers is not None:
                os.close(each.answers)

    def _details(self) -> dict[str, str]:
        return {"options": self._options} | {each.role: describe(each.state) for each in self._daemons}

    def _publish(self) -> None:
        if (details := self._details()) != self._published:
            with contextlib.suppress(OSError):  # A full disk must not end the supervisor.
                self._record.write(details)
                self._published = details

    def _end(self) -> None:
        """Leave the daemons that are ready. One that is starting may have no record yet to be stopped by."""
        for each in self._daemons:
            if each.ready_at is None and each.child is not None and each.child.returncode is None:
                os.kill(each.child.pid, signal.SIGKILL)
                os.waitpid(each.child.pid, 0)
        with contextlib.suppress(OSError):
            self._record.remove()


def _open_pipe(stack: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for fd in ends:
        stack.callback(os.close, fd)
    return ends
