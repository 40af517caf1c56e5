"""`runtime job` and its commands."""

import codecs
import io
import shlex
import time
from datetime import timedelta
from functools import partial
from typing import Any

import click

from actors.wire import unwrap_actor_errors
from runtime.base._resources import show_resources
from runtime.base._waiting import first_of, persistently
from runtime.cli import _options
from runtime.cli._connecting import complete_from_cluster, with_session
from runtime.cli._failures import NOT_STARTED, CommandFailed
from runtime.cli._interrupted import Interrupted
from runtime.cli._output import examples, say, say_json, show_time, table
from runtime.cli._progress import progress
from runtime.cli._signals import run, wait_for_signal
from runtime.client import _jobs
from runtime.client._connect import connect
from runtime.client.session._session import ClusterSession, current_session
from runtime.model._env import Env
from runtime.model._jobs import JobStatus
from runtime.model._needs import Labels, Needs, check_needs

_MAX_RETRIES = 10_000
_COMMAND_WIDTH = 60


async def _job_ids(session: ClusterSession) -> list[str]:
    return [each.id for each in await session.jobs.listing()]


_id_argument = click.argument("id", shell_complete=complete_from_cluster(_job_ids))


@click.group(
    epilog=examples(
        "runtime job submit --working-dir . -- python train.py", "runtime job list", "runtime job stop 3f2a"
    ),
    invoke_without_command=True,
)
@click.pass_context
def job(context: click.Context) -> None:
    """Run commands in the cluster, where they outlive this shell.

    The start of a job's id will do for the whole.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@job.command(
    context_settings={"allow_interspersed_args": False},
    epilog=examples(
        "runtime job submit --working-dir . -- python train.py --epochs 3",
        """runtime job submit --resources '{"GPU": 1}' --retries 2 --no-wait -- nvidia-smi""",
        "runtime job submit --env MODE=fast -- sh -c 'echo $MODE'  # no shell unless you ask for one",
    ),
)
@_options.env_options
@click.option(
    "--resources",
    type=_options.RESOURCES,
    help="""Reserved while it runs, as '{"CPU": 2, "GPU": 1}'. [default: none]""",
)
@click.option("--labels", type=_options.LABELS, help="""Of its node, as '{"zone": "a"}'.""")
@click.option(
    "--retries",
    default="0",
    type=_options.whole_number(0, _MAX_RETRIES),
    show_default=True,
    help="How many more times to run it if it fails.",
)
@click.option("--no-wait", is_flag=True, help="Print its id, and return at once.")
@_options.address_option
@click.argument("command", nargs=-1, required=True, shell_complete=_options.complete_files)
def submit(
    command: tuple[str, ...], resources: dict[str, float | str] | None, labels: Labels | None, **options: Any
) -> None:
    """Run a command as a job.

    This shows its output, and exits with its exit code. Ctrl-C ends only the waiting.
    """
    try:
        needs = check_needs({"resources": resources, "labels": labels})
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--resources'") from None
    if not command[0]:
        raise click.UsageError("the command is empty")
    run(partial(_submit, command, needs, **options))


@job.command("list", epilog=examples("runtime job list", "runtime job list --json"))
@with_session
@_options.json_option
async def list_jobs(session: ClusterSession, as_json: bool) -> None:
    """Show the jobs, oldest first."""
    found = await session.jobs.listing()
    if as_json:
        say_json(found)
    elif found:
        header = "JOB", "STATE", "EXIT", "ATTEMPT", "SUBMITTED", "RAN FOR", "COMMAND"
        say(*table(header, *map(_row, found)))
    else:
        say("There are no jobs.")


@job.command(epilog=examples("runtime job status 3f2a", "runtime job status 3f2a --json"))
@_id_argument
@with_session
@_options.json_option
async def status(session: ClusterSession, id: str, as_json: bool) -> None:
    """Show one job."""
    with unwrap_actor_errors():
        found = await session.jobs.status(id)
    if as_json:
        say_json(found)
    else:
        say(*describe_job(found))


@job.command(epilog=examples("runtime job logs 3f2a", "runtime job logs --follow 3f2a"))
@_id_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@with_session
async def logs(session: ClusterSession, id: str, follow: bool) -> None:
    """Show what a job has printed."""
    await _show_output(session, id, follow=follow)
    with unwrap_actor_errors():
        job = await session.jobs.status(id)
    if job.started_at is None:
        outcome = {"pending": "has not started yet.", "stopped": "was stopped before it started."}
        say(*f"Job {job.id} {outcome.get(job.state, f'never started: {job.note}')}".split("\n"), error=True)


@job.command(epilog=examples("runtime job stop 3f2a"))
@_id_argument
@with_session
async def stop(session: ClusterSession, id: str) -> None:
    """End a job for good, with its subprocesses and actors.

    Its processes get SIGTERM, and ten seconds later SIGKILL.
    """
    async with progress("Stopping the job"):
        with unwrap_actor_errors():
            await session.jobs.request_stop(id)
            ended = await session.jobs.wait_ended(id)
    say(f"Stopped job {ended.id}." if ended.state == "stopped" else f"Job {ended.id} had {ended.state}.")


async def _submit(
    command: tuple[str, ...], needs: Needs, env: Env | None, retries: int, no_wait: bool, address: str | None
) -> None:
    async with connect(address):
        session = current_session()
        async with progress("Submitting the job"):
            id = await _jobs.submit(session, command, needs=needs, env=env, retries=retries)
        if no_wait:
            say(id)
            return
        say(f"Submitted job {id}.", error=True)
        ended = await first_of(partial(_follow_to_end, session, id), wait_for_signal)
    if not isinstance(ended, JobStatus):
        say(f"The job goes on: see `runtime job logs --follow {id}` or `runtime job stop {id}`.", error=True)
        raise Interrupted(ended)
    if ended.state != "succeeded":
        outcome = "was stopped" if ended.state == "stopped" else f"failed: {ended.note}"
        never_ran = ended.state == "failed" and ended.started_at is None
        raise CommandFailed(f"job {id} {outcome}", ended.exit_code or (NOT_STARTED if never_ran else 1))


async def _follow_to_end(session: ClusterSession, id: str) -> JobStatus:
    async with progress("Waiting for the job to start"):
        await persistently(session.jobs.wait_begun, id)
    await _show_output(session, id, follow=True)
    return await persistently(session.jobs.wait_ended, id)


async def _show_output(session: ClusterSession, id: str, *, follow: bool) -> None:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("backslashreplace"), True)
    is_mid_line = False

    def show(data: bytes) -> None:
        nonlocal is_mid_line
        if text := decoder.decode(data, final=not data):
            say(*text.split("\n"), finish_line=False)
            is_mid_line = not text.endswith("\n")

    warn = partial(say, "Lost the head; waiting for it. The job goes on.", error=True)
    await _jobs.read_output(session, id, show, follow=follow, on_absence=warn)
    show(b"")
    if is_mid_line:
        say("")


def describe_job(job: JobStatus) -> list[str]:
    note, *details = job.note.split("\n")
    summary = (
        ("Job", job.id),
        ("Command", shlex.join(job.command)),
        ("State", job.state),
        ("Exit code", job.exit_code),
        ("Attempt", f"{job.attempt} of {job.retries + 1}"),
        ("Resources", job.resources and show_resources(job.resources)),
        ("Variables", ", ".join(job.env_vars)),
        ("Node", job.node),
        ("PID", job.pid),
        ("Submitted", show_time(job.submitted_at)),
        ("Started", show_time(job.started_at)),
        ("Ended", show_time(job.ended_at)),
        ("Last failure", note),
    )
    return [*table(*(each for each in summary if each[1] not in (None, "", {}))), *details]


def _row(job: JobStatus) -> tuple[object, ...]:
    command = shlex.join(job.command)
    seconds = None if job.started_at is None else max(0, (job.ended_at or time.time()) - job.started_at)
    return (
        job.id,
        job.state,
        job.exit_code,
        f"{job.attempt}/{job.retries + 1}",
        show_time(job.submitted_at),
        None if seconds is None else timedelta(seconds=round(seconds)),
        command if len(command) <= _COMMAND_WIDTH else command[: _COMMAND_WIDTH - 3] + "...",
    )
