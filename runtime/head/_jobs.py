"""The head's actor for jobs: it keeps their records and output, and gives each attempt a runner."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import field, replace

import trio

import actors
from actors import ActorNotFound, Overloaded
from actors.basics import dataclass
from actors.wire import ChangeNotifier, restart_backoff
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.storage._events import record_event
from runtime.model import _jobs as model
from runtime.model._env_spec import EnvSpec
from runtime.model._jobs import JobRecord, JobState, JobStatus, Output
from runtime.model._specs import ActorSpec, Exit
from runtime.services._jobs import JobsService
from runtime.services._observing import Level

MAX_UNFINISHED = 1000
HISTORY_JOBS = 500
HISTORY_BYTES = 256 * 1024**2


@dataclass
class _Job:
    record: JobRecord
    output_size: int = 0
    lock: trio.Lock = field(default_factory=trio.Lock)
    """The lock is held from reading `record` until the next record has been stored."""
    changes: ChangeNotifier = field(default_factory=ChangeNotifier)


class Jobs(JobsService, concurrency=1_000_000, grace=0):
    """The directory owns the runners, so commands keep running while this actor or the head restarts.

    A change is stored and then made in memory. Methods are shielded, so cancellation cannot come between.
    """

    def __init__(self, head: HeadContext, directory: Directory) -> None:
        self._head = head
        self._directory = directory
        self._jobs: dict[str, _Job] = {}
        self._admitting = trio.Lock()

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        survivors = {each.summary.id for each in await self._directory.overview()}
        async with actors.open_background() as self._nursery:
            for record, output_size in await self._head.store.read_jobs():
                self._jobs[record.status.id] = job = _Job(record, output_size)
                if not record.status.has_ended:
                    has_runner = record.actor in survivors or record.status.state == "running"
                    self._nursery.start_soon(self._run_attempts, job, has_runner)
            yield

    async def submit(self, record: JobRecord) -> None:
        async with self._admitting:
            if record.status.id in self._jobs:
                return
            if sum(not each.record.status.has_ended for each in self._jobs.values()) >= MAX_UNFINISHED:
                raise Overloaded(f"{MAX_UNFINISHED} jobs are pending or running; wait for some, or stop them")
            job = _Job(record)
            await self._save(job, record.with_status(submitted_at=time.time()))
            self._jobs[record.status.id] = job
            record_event("job", record.status.id, f"Job {record.status.id} was submitted.")
            self._nursery.start_soon(self._run_attempts, job, False)

    async def listing(self) -> list[JobStatus]:
        return [each.record.status for each in self._jobs.values()]

    async def status(self, id: str) -> JobStatus:
        return self._find(id).record.status

    async def wait_begun(self, id: str) -> None:
        job = self._find(id)
        await job.changes.wait_until(lambda: job.record.status.started_at or job.record.status.has_ended)

    async def wait_ended(self, id: str) -> JobStatus:
        job = self._find(id)
        await job.changes.wait_until(lambda: job.record.status.has_ended)
        return job.record.status

    async def request_stop(self, id: str) -> None:
        job = self._find(id)
        async with job.lock:
            # A job whose command has exited with 0 has succeeded, even if it is still cleaning up.
            if not job.record.status.has_ended and job.record.status.exit_code != 0:
                await self._save(job, replace(job.record, stopping=True))

    async def read_output(self, id: str, offset: int, wait: bool) -> Output:
        job = self._find(id)
        if wait:
            await job.changes.wait_until(lambda: job.output_size > offset or job.record.status.has_ended)
        return await self._head.store.read_job_output(job.record.status.id, offset, model.CHUNK_BYTES)

    async def read_tail(self, id: str) -> bytes:
        offset = max(0, self._find(id).output_size - model.CHUNK_BYTES)
        return (await self.read_output(id, offset, False)).data

    async def env_of(self, runner: str) -> EnvSpec | None:
        job = self._job_run_by(runner)
        return job.record.runner.env if job and job.record.runner else None

    async def begin(self, runner: str, node: str) -> JobStatus | None:
        async with self._lock_job_of(runner) as job:
            if job is None or job.record.stopping:
                return None
            if job.record.status.state == "pending":
                record = replace(job.record, output_start=job.output_size)
                await self._save(job, record.with_status(state="running", node=node, started_at=time.time()))
            return job.record.status

    async def report_pid(self, runner: str, pid: int) -> None:
        async with self._lock_job_of(runner) as job:
            if job is not None:
                await self._save(job, job.record.with_status(pid=pid))

    async def report_output(self, runner: str, output: Output) -> None:
        async with self._lock_job_of(runner) as job:
            if job is not None and (offset := job.record.output_start + output.offset) >= job.output_size:
                chunk = Output(offset, output.data)
                await self._head.store.add_job_output(model.job_of(runner), chunk, model.MAX_OUTPUT_BYTES)
                job.output_size = offset + len(output.data)
                job.changes.notify()

    async def report_exit(self, runner: str, returncode: int) -> None:
        async with self._lock_job_of(runner) as job:
            if job is not None:
                await self._save(job, model.note_exit(job.record, returncode))

    def _find(self, id: str) -> _Job:
        found = [job for each, job in self._jobs.items() if id and each.startswith(id)]
        if len(found) != 1:
            problem = "several jobs have ids that start with" if found else "there is no job"
            raise ActorNotFound(f"{problem} {id!r}; `runtime job list` lists them")
        return found[0]

    def _job_run_by(self, runner: str) -> _Job | None:
        job = self._jobs.get(model.job_of(runner))
        return job if job and job.record.actor == runner and not job.record.status.has_ended else None

    @asynccontextmanager
    async def _lock_job_of(self, runner: str) -> AsyncIterator[_Job | None]:
        """Lock the runner's job and yield it. Yield None if the runner was replaced or the job has ended."""
        if (job := self._job_run_by(runner)) is None:
            yield None
        else:
            async with job.lock:
                yield self._job_run_by(runner)

    async def _save(self, job: _Job, record: JobRecord) -> None:
        await self._head.store.put_job(record, is_new=record.status.id not in self._jobs)
        before, job.record = job.record, record
        if record.status.state != before.status.state:
            _record_state_change(record.status)
        job.changes.notify()

    async def _run_attempts(self, job: _Job, has_runner: bool) -> None:
        while not job.record.status.has_ended:
            runner = job.record.actor
            if not has_runner:
                await self._start_runner(job)
            exit = await self._wait_exit(job, runner)
            # End the actors of this attempt's clients now, since a retry may need their names.
            for client in await self._head.leases.clients():
                if model.attempt_of(str(client.id)) == runner:
                    await self._directory.release(str(client.id), False)
            async with job.lock:
                record = model.after_attempt(job.record, exit, time.time())
                if record.status.has_ended:
                    await self._trim_history(job)
                await self._save(job, record)
            has_runner = False

    async def _start_runner(self, job: _Job) -> None:
        delay = restart_backoff(job.record.status.attempt - 1, self._head.endpoint.actor_host.random)
        with trio.move_on_after(delay):
            await job.changes.wait_until(lambda: job.record.stopping)
        record = job.record
        assert record.runner is not None
        if not record.stopping:
            label = f"Job({record.status.id})"
            spec = ActorSpec(record.actor, label, record.runner, record.needs, console=record.console)
            await self._directory.begin(spec)

    async def _wait_exit(self, job: _Job, runner: str) -> Exit:
        async def pass_on_stop() -> None:
            await job.changes.wait_until(lambda: job.record.stopping)
            await self._directory.request_end(runner, actors.Stopped())

        async with actors.open_background() as nursery:
            nursery.start_soon(pass_on_stop)
            try:
                exit = await self._directory.wait_exit(runner)
            except actors.RemoteError as error:
                if not isinstance(error.__cause__, ActorNotFound):
                    raise
                # The runner was never started, or it ended just before the previous head did.
                exit = Exit(actors.ProcessExited())
        return exit

    async def _trim_history(self, ending: _Job) -> None:
        ended = [each for each in self._jobs.values() if each.record.status.has_ended]
        ended.sort(key=lambda each: each.record.status.ended_at or 0, reverse=True)
        size, forgotten = 0, []
        for count, job in enumerate([ending, *ended], start=1):
            size += min(job.output_size, model.MAX_OUTPUT_BYTES)
            if count > HISTORY_JOBS or size > HISTORY_BYTES:
                forgotten.append(job.record.status.id)
                del self._jobs[job.record.status.id]
        for id in forgotten:
            await self._head.store.remove_job(id)


def _record_state_change(job: JobStatus) -> None:
    reason, _, detail = job.note.partition("\n")
    news: dict[JobState, tuple[str, Level]] = {
        "running": (f"started on node {job.node}.", "info"),
        "pending": (f"failed, and will be run again: {reason}", "warning"),
        "succeeded": ("succeeded.", "info"),
        "failed": (f"failed: {reason}", "error"),
        "stopped": ("was stopped.", "info"),
    }
    text, level = news[job.state]
    record_event("job", job.id, f"Job {job.id} {text}", level=level, detail=detail)
