"""Stand-ins for the subprocesses that a node runs: uv, and a job's command."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import trio

from actors.wire import ChangeNotifier
from runtime.base._errors import EnvSetupFailed, InstallerKilled
from runtime.client.session._session import current_session
from runtime.model._env_layout import python_of
from runtime.node.envs import _cache
from runtime.node.envs._agent import EnvAgent
from runtime.testing._machines import Process, current_process
from runtime.worker.jobs import _runner
from tests.simulation.history import MEMORY, Finished, Ran, record

UNKNOWN_PACKAGE = "unknown"
_INSTALLED = "installed.txt"


async def _install(agent, request, draft: Path, say) -> Path:
    """As in a real build, the folder looks like an environment before it has its packages."""
    site, machine = (process := current_process.get()).site, process.machine
    python_of(venv := draft / "venv").parent.mkdir(parents=True)
    (venv / "lib").mkdir()
    for file in python_of(venv), venv / "pyvenv.cfg":
        file.touch()
    for requirement in request.packages.requirements:
        say(f"Downloading {requirement}")
        await trio.sleep(site.world.random.choice((0.1, 0.5, 2)) * site.settings.heartbeat_interval)
        while site.installers.get(machine) == "slow":  # noqa: ASYNC110
            await trio.sleep(site.settings.heartbeat_interval)
        if site.installers.get(machine) == "killed":
            raise InstallerKilled("the installer was killed by signal 9")
        if site.installers.get(machine) == "failing" or requirement == UNKNOWN_PACKAGE:
            raise EnvSetupFailed(f"{requirement} was not found")
        with (venv / _INSTALLED).open("a") as file:
            print(requirement, file=file)
    return venv


def installed_in(venv: str | None) -> list[str]:
    return Path(venv, _INSTALLED).read_text().split() if venv and Path(venv, _INSTALLED).exists() else []


@contextmanager
def _lock(folder: Path, *, wait: bool = False) -> Iterator[bool]:
    """The kernel releases a dead process's `flock`, but a simulated process keeps its descriptors."""
    process = current_process.get()
    locks = process.site.locks
    if folder in locks and locks[folder].alive:
        yield False
        return
    locks[folder] = process
    try:
        yield True
    finally:
        if locks.get(folder) is process:
            del locks[folder]


def output_of(op: str, attempt: int, lines: int) -> bytes:
    return "".join(f"{op} attempt {attempt} line {number}\n" for number in range(lines)).encode()


class _Command(trio.abc.ReceiveStream):
    """The command `OP LINES SECONDS FAILURES` prints lines, and fails in its first attempts.

    It is also its own stdout, and what `psutil` would give for it.
    """

    def __init__(self, worker: Process, command: list[str], attempt: int) -> None:
        op, lines, seconds, failures = command
        runner, self._unread, self._changes = current_session().owner, b"", ChangeNotifier()

        async def main(process):
            record(MEMORY, Ran(op, runner))
            for line in output_of(op, attempt, int(lines)).splitlines(keepends=True):
                await trio.sleep(float(seconds))
                self._unread += line
                self._changes.notify()
            record(MEMORY, Finished(op, runner, code := int(attempt <= int(failures))))
            process.exit(code)

        world = worker.site.world
        self._process = world.start(f"{worker.machine}-command{next(world.numbers)}", main)
        self._process.on_exit.append(self._changes.notify)
        worker.children.append(self._process)
        self.stdout, self.pid, self.wait = self, self._process.pid, self._process.wait

    @property
    def returncode(self) -> int | None:
        return self._process.code

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await self._changes.wait_until(lambda: self._unread or not self._process.alive)
        data, self._unread = self._unread, b""
        return data

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def _open_process(command: list[str], *, env: dict[str, str], **_) -> _Command:
    await trio.lowlevel.checkpoint()
    return _Command(current_process.get(), command, int(env["attempt"]))


def _signal_descendants(number: signal.Signals) -> None:
    for child in current_process.get().children:
        child.exit(-number)


async def _reap_nothing(command: int) -> None:
    await trio.sleep_forever()


def stand_ins():
    """Each as an owner, the name of its attribute, and the stand-in."""
    return [
        (EnvAgent, "_install", _install),
        (_cache, "_lock", _lock),
        (trio.lowlevel, "open_process", _open_process),
        (_runner.JobRunner, "_variables", lambda _, status: {"attempt": str(status.attempt)}),
        (_runner, "_descendants", lambda: [each for each in current_process.get().children if each.alive]),
        (_runner, "_signal_descendants", _signal_descendants),
        (_runner, "_reap_orphans", _reap_nothing),
    ]
