"""Submitting a job and reading its output, from any client."""

import time
from collections.abc import Callable, Sequence

from actors import ActorDied, ActorUnreachable
from actors.wire import unwrap_actor_errors
from runtime.base._errors import Infeasible
from runtime.base._waiting import persistently
from runtime.client.session._session import ClusterSession
from runtime.model._env import Env
from runtime.model._jobs import JobRecord, JobStatus
from runtime.model._needs import Needs
from runtime.services._jobs import JOB_RUNNER

_ID_LENGTH = 12


async def submit(
    session: ClusterSession, command: Sequence[str], *, needs: Needs, env: Env | None = None, retries: int = 0
) -> str:
    """Submit a job, and return its id once the head has stored it."""
    with unwrap_actor_errors():
        if (reason := await session.autoscaler.check_feasible(needs.shape)) is not None:
            raise Infeasible(f"the job cannot start: {reason}")
        runner = await session.ship_program(JOB_RUNNER, None, env)
        id = session.endpoint.actor_host.new_id()[:_ID_LENGTH]
        names = sorted(runner.env.variables) if runner.env else []
        status = JobStatus(
            id, list(command), time.time(), retries=retries, resources=needs.resources, env_vars=names
        )
        await session.jobs.submit(JobRecord(status, runner, needs, session.console))
    return id


async def read_output(
    session: ClusterSession,
    id: str,
    show: Callable[[bytes], object],
    *,
    follow: bool,
    on_absence: Callable[[], object] = lambda: None,
) -> None:
    """Pass a job's output to `show`. With `follow`, go on until the job ends, even if the head restarts."""
    offset = 0
    with unwrap_actor_errors():
        id = (await session.jobs.status(id)).id
        read = session.jobs.read_output
        while True:
            try:
                output = await read(id, offset, follow)
            except (ActorDied, ActorUnreachable):
                if not follow:
                    raise
                on_absence()
                output = await persistently(read, id, offset, True)
            if not output.data:
                return
            if output.offset > offset:
                show(b"%s... %d bytes are not kept\n" % (b"\n" * bool(offset), output.offset - offset))
            show(output.data)
            offset = output.offset + len(output.data)
