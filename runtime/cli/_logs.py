"""`runtime logs` and `runtime events`."""

import dataclasses
import json

import click
import trio

import actors
from actors.wire import Service
from runtime._connect import connect
from runtime._session import Session, current_session
from runtime._text import first_line
from runtime._waiting import first_of, persistently
from runtime.cli._completion import complete_from_cluster
from runtime.cli._help import examples
from runtime.cli._options import address_option, checked, json_option, whole_number
from runtime.cli._output import say, say_json, show_time
from runtime.cli._signals import run, wait_for_signal
from runtime.head._events import EVENTS, EVENTS_KEPT, Event, EventLog
from runtime.logs._reader import POLL_SECONDS, LogReader, Passage

_follow_option = click.option("--follow", "-f", is_flag=True, help="Go on with what comes, until Ctrl-C.")
_lines_option = click.option(
    "--lines",
    "-n",
    metavar="N",
    callback=checked(whole_number(0, 10**9)),
    help="Begin with only the last N. [default: all that are kept]",
)


async def _list_names(session: Session) -> list[str]:
    labels = [each.summary.label.removesuffix(")") for each in await session.directory.overview()]
    return sorted({"head", "node", *(half for label in labels for half in label.split("(", 1))})


@click.command(
    epilog=examples(
        "runtime logs counter",
        "runtime logs --follow --lines 20 embed # every replica of a deployment",
        "runtime logs head",
    )
)
@click.argument("actor", shell_complete=complete_from_cluster(_list_names))
@_follow_option
@_lines_option
@address_option
def logs(actor: str, follow: bool, lines: int | None, address: str | None) -> None:
    """Show what an actor has printed, on whichever node, also after its death.

    ACTOR is a name, a class, a label from `runtime tree`, the start of an id, or a deployment. It can also
    be a node's id, `node` for every node's own log, or `head`.
    """
    run(_logs, actor, follow, lines, address)


@click.command(epilog=examples("runtime events --lines 20", "runtime events --follow --json"))
@_follow_option
@_lines_option
@json_option
@address_option
def events(follow: bool, lines: int | None, as_json: bool, address: str | None) -> None:
    """Show what has happened: nodes, deaths, restarts, rollouts, scaling and jobs."""
    run(_events, follow, EVENTS_KEPT if lines is None else lines, as_json, address)


async def _logs(query: str, follow: bool, lines: int | None, address: str | None) -> None:
    warned: set[str] = set()

    def show(passages: list[Passage]) -> None:
        for daemon in sorted(set(reader.unanswered) - warned):
            say(f"Warning: {daemon} is not answering, so its logs are missing.", error=True)
            warned.add(daemon)
        for each in passages:
            say(*(f"[{each.label}] {line}" if reader.found > 1 else line for line in each.lines))

    async def keep_following() -> None:
        while True:
            await trio.sleep(0 if reader.more else POLL_SECONDS)
            show(await persistently(reader.read))

    async with connect(address):
        session = current_session()
        reader = LogReader(session.endpoint, session.head, query, lines)
        while reader.more:
            show(await reader.read())
        if follow:
            if not reader.found:
                say(f"No log matches {query!r} yet; waiting for one.", error=True)
            await first_of(keep_following, wait_for_signal)
        elif not reader.found:
            raise actors.ActorNotFound(
                f"no log matches {query!r} on the machines that are in the cluster now; `runtime tree` and "
                "`runtime events` name the actors"
            )
        show(reader.finish())


async def _events(follow: bool, count: int, as_json: bool, address: str | None) -> None:
    def show(found: list[Event]) -> None:
        for each in found:
            say(json.dumps(dataclasses.asdict(each)) if as_json else _describe(each))

    async def keep_following(after: int) -> None:
        while True:
            found = await persistently(log.read, after, True)
            show(found)
            after = found[-1].number

    async with connect(address):
        session = current_session()
        log = session.endpoint.service(EventLog, Service(session.head, EVENTS))
        kept = await log.read(0, False)
        wanted = kept[max(0, len(kept) - count) :]
        if as_json and not follow:
            say_json(wanted)
        else:
            show(wanted)
        if follow:
            await first_of(lambda: keep_following(kept[-1].number if kept else 0), wait_for_signal)


def _describe(event: Event) -> str:
    return f"{show_time(event.time)}  {event.level:7}  {event.kind:10}  {first_line(event.text)}"
