"""`runtime logs`."""

import click
import trio

import actors
from runtime.base._waiting import first_of, persistently
from runtime.cli._completion import complete_from_cluster
from runtime.cli._help import examples
from runtime.cli._options import address_option, follow_option, lines_option
from runtime.cli._output import say
from runtime.cli._signals import run, wait_for_signal
from runtime.client._connect import connect
from runtime.client.observe._log_reader import POLL_SECONDS, LogReader, Passage
from runtime.client.session._session import ClusterSession, current_session


async def _list_names(session: ClusterSession) -> list[str]:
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
@follow_option
@lines_option
@address_option
def logs(actor: str, follow: bool, lines: int | None, address: str | None) -> None:
    """Show what an actor has printed, on whichever node, also after its death.

    ACTOR is a name, a class, a label from `runtime tree`, the start of an id, or a deployment. It can also
    be a node's id, `node` for every node's own log, or `head`.
    """
    run(_logs, actor, follow, lines, address)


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
        while reader.has_backlog:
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
