"""`runtime logs` and `runtime events`: what actors have printed, and what has happened to the cluster."""

import dataclasses
import json
import os
from contextlib import AsyncExitStack

import click
import trio

import actors
from runtime.base._errors import HeadDown, NoCluster
from runtime.base._home import Home
from runtime.base._text import first_line
from runtime.base._waiting import first_of, persistently
from runtime.cli._connecting import complete_from_cluster, with_session
from runtime.cli._failures import UNREACHABLE, CommandFailed
from runtime.cli._options import address_option, follow_option, json_option, lines_option
from runtime.cli._output import examples, say, say_json, show_time
from runtime.cli._signals import run, wait_for_signal
from runtime.client._connect import connect
from runtime.client.observe._log_reader import POLL_SECONDS, BaseLogReader, LocalLogReader, LogReader, Passage
from runtime.client.session._session import ClusterSession, current_session
from runtime.services._observing import Event, EventLogService


async def _list_names(session: ClusterSession) -> list[str]:
    labels = [each.summary.label.removesuffix(")") for each in await session.directory.overview()]
    return sorted({"access", "head", "node", *(half for label in labels for half in label.split("(", 1))})


@click.command(
    epilog=examples(
        "runtime logs counter",
        "runtime logs --follow --lines 20 embed # every replica of a deployment",
        "runtime logs head",
        "runtime logs access # a line for each HTTP, gRPC and WebSocket request",
    )
)
@click.argument("actor", shell_complete=complete_from_cluster(_list_names))
@follow_option
@lines_option
@address_option
def logs(address: str | None, actor: str, follow: bool, lines: int | None) -> None:
    """Show what an actor has printed, on whichever node, also after its death.

    ACTOR is a name, a class, a label from `runtime tree`, the start of an id, or a deployment. It can also
    be a node's id, `node` for every node's own log, `head`, or `access` for the access log. While the
    head is down, this reads the logs of this machine.
    """
    run(_find_logs, address, actor, follow, lines)


async def _find_logs(address: str | None, actor: str, follow: bool, lines: int | None) -> None:
    home = Home.default()
    async with AsyncExitStack() as stack:
        reader: BaseLogReader
        try:
            await stack.enter_async_context(connect(address))
            reader = LogReader(current_session().endpoint, current_session().head, actor, lines)
        except NoCluster as error:
            named = address or os.environ.get("RUNTIME_ADDRESS")
            is_ours = isinstance(error, HeadDown) or not named or named == home.head_url()
            await (trial := LocalLogReader(home.path / "logs", actor, 0)).read()
            if not (is_ours and trial.found):
                raise
            say(f"Warning: no head answers, so these are only the logs in {home.logs}.", error=True)
            reader = LocalLogReader(home.logs, actor, lines)
        await _show_logs(reader, actor, follow)


async def _show_logs(reader: BaseLogReader, actor: str, follow: bool) -> None:
    warned: set[str] = set()

    def show(passages: list[Passage]) -> None:
        for daemon in sorted(set(reader.unanswered) - warned):
            say(f"Warning: {daemon} is not answering, so that machine's logs are missing.", error=True)
            warned.add(daemon)
        for each in passages:
            say(*(f"[{each.label}] {line}" if reader.found > 1 else line for line in each.lines))

    async def keep_following() -> None:
        while True:
            await trio.sleep(0 if reader.more else POLL_SECONDS)
            show(await persistently(reader.read))

    while reader.has_backlog:
        show(await reader.read())
    if follow:
        if not reader.found:
            say(f"No log matches {actor!r} yet; waiting for one.", error=True)
        await first_of(keep_following, wait_for_signal)
    elif not reader.found and reader.unanswered:
        raise CommandFailed(f"no log that could be read matches {actor!r}; try again shortly", UNREACHABLE)
    elif not reader.found:
        raise actors.ActorNotFound(
            f"no log matches {actor!r} on the machines that are in the cluster now; `runtime tree` and "
            "`runtime events` name the actors. An actor that has printed nothing has no log, and one inside "
            "another process writes to that process's log, such as `head` or `node`"
        )
    show(reader.finish())


@click.command(epilog=examples("runtime events --lines 20", "runtime events --follow --json"))
@follow_option
@lines_option
@json_option
@with_session
async def events(session: ClusterSession, follow: bool, lines: int | None, as_json: bool) -> None:
    """Show what has happened: nodes, deaths, restarts, rollouts, scaling and jobs."""
    log = EventLogService.at(session.endpoint, session.head)

    def show(found: list[Event]) -> None:
        for each in found:
            say(json.dumps(dataclasses.asdict(each)) if as_json else _describe_event(each))

    async def keep_following(after: int) -> None:
        while True:
            found = await persistently(log.read, after, True)
            show(found)
            after = found[-1].number

    kept = await log.read(0, False)
    wanted = kept if lines is None else kept[max(0, len(kept) - lines) :]
    if as_json and not follow:
        say_json(wanted)
    else:
        show(wanted)
    if follow:
        await first_of(lambda: keep_following(kept[-1].number if kept else 0), wait_for_signal)


def _describe_event(event: Event) -> str:
    return f"{show_time(event.time)}  {event.level:7}  {event.kind:10}  {first_line(event.text)}"
