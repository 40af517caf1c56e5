"""The actor that runs one attempt of a job, as a subprocess of its own worker."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import psutil
import trio

import actors
from actors.wire import open_nursery
from runtime.base._platform import child_pids
from runtime.base._waiting import first_of, persistently
from runtime.client.session._session import current_session
from runtime.model._jobs import ATTEMPT_VARIABLE, CHUNK_BYTES, JobStatus
from runtime.model._specs import split_worker_id
from runtime.services._jobs import TERMINATE_SECONDS
from runtime.worker.jobs._spool import Spool

_GATHER_SECONDS = 0.05
"""The pause between reports of output, so that a chatty command does not cost the head a write per line."""
_PIPE_SECONDS = 1.0

# The exit codes that a shell uses.
_NOT_RUNNABLE, _NOT_FOUND = 126, 127


class JobRunner(actors.Actor):
    """Runs a job's command, and lives until the head has its output and exit code, however long that is."""

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self._session = current_session()
        self._id = split_worker_id(self._session.owner)[0]
        self._spool = Spool(self._session.endpoint.token)
        self._stopping = trio.Event()
        async with open_nursery() as nursery:
            nursery.start_soon(self._run)
            yield
            self._stopping.set()

    async def _run(self) -> None:
        jobs = self._session.jobs
        status = await persistently(jobs.begin, self._id, str(self._session.endpoint.address.node))
        if status is not None:
            async with open_nursery() as nursery:
                nursery.start_soon(self._report_output)
                returncode = await self._run_command(status, nursery)
                self._spool.close()
            await persistently(jobs.report_exit, self._id, returncode)
        actors.exit()

    async def _run_command(self, status: JobStatus, reports: trio.Nursery) -> int:
        if status.attempt > 1:
            reason = status.note.partition("\n")[0]
            self._print(f"--- attempt {status.attempt} of {status.retries + 1}, after: {reason}")
        try:
            process = await trio.lowlevel.open_process(
                status.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=self._variables(status),
                # Its own group, so that a script's `kill 0` does not kill this worker.
                process_group=0,
            )
        except OSError as error:
            self._print(f"Cannot run {status.command[0]!r}: {error.strerror}")
            return _NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE
        assert process.stdout is not None
        reports.start_soon(persistently, self._session.jobs.report_pid, self._id, process.pid)
        async with process.stdout, open_nursery() as reading:
            reading.start_soon(self._read, process.stdout)
            await first_of(process.wait, self._stopping.wait, lambda: _reap_orphans(process.pid))
            if is_cut_short := process.returncode is None:
                _signal_descendants(signal.SIGTERM)
                with trio.move_on_after(TERMINATE_SECONDS):
                    await process.wait()
                    # A shell dies of the signal at once, while the program under it is still saving its work.
                    while _descendants():  # noqa: ASYNC110 (most are not our children)
                        await trio.sleep(_GATHER_SECONDS)
            # Kill what is left now. The node does so only when this worker ends, which needs the head.
            _signal_descendants(signal.SIGKILL)
            reading.cancel_scope.relative_deadline = _PIPE_SECONDS
        # A command that exits with 0 on SIGTERM, as in a drain, has still not finished its work.
        return await process.wait() or (-signal.SIGTERM if is_cut_short else 0)

    def _variables(self, status: JobStatus) -> dict[str, str]:
        return {
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
            "PWD": os.getcwd(),
            "RUNTIME_ADDRESS": self._session.all_heads,
            "RUNTIME_TOKEN": self._session.endpoint.token,
            "RUNTIME_JOB_ID": status.id,
            ATTEMPT_VARIABLE: self._id,
        }

    def _print(self, line: str) -> None:
        self._spool.write(f"{line}\n".encode(errors="backslashreplace"))

    async def _read(self, pipe: trio.abc.ReceiveStream) -> None:
        async for data in pipe:
            self._spool.write(bytes(data))

    async def _report_output(self) -> None:
        while output := await self._spool.take():
            # A full disk at the head must not end the command. Readers are told of the gap.
            with contextlib.suppress(actors.RemoteError):
                await persistently(self._session.jobs.report_output, self._id, output)
            if len(output.data) < CHUNK_BYTES:
                await trio.sleep(_GATHER_SECONDS)


def _descendants() -> list[psutil.Process]:
    """Return this process's living descendants. That includes daemons, as a worker adopts orphans."""
    living = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if each.status() != psutil.STATUS_ZOMBIE:
                living.append(each)
    return living


def _signal_descendants(number: int) -> None:
    for each in _descendants():
        with contextlib.suppress(psutil.Error):
            each.send_signal(number)


async def _reap_orphans(command: int) -> None:
    """Reap adopted orphans as init would, or they would pile up as zombies during a long job."""
    with trio.open_signal_receiver(signal.SIGCHLD) as deaths:
        async for _ in deaths:
            for pid in set(child_pids()) - {command}:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG)  # noqa: ASYNC222 (it does not wait)
