"""`runtime tree`."""

from collections.abc import Iterator

import click

from runtime.base._text import first_line
from runtime.cli._help import examples
from runtime.cli._options import address_option, json_option
from runtime.cli._output import say, say_json, table
from runtime.cli._signals import run
from runtime.client._connect import connect
from runtime.client.observe._survey import Branch, survey
from runtime.client.session._session import current_session


@click.command(epilog=examples("runtime tree", "runtime tree --json --address ws://10.0.0.5:7420"))
@address_option
@json_option
def tree(address: str | None, as_json: bool) -> None:
    """Show every actor in the cluster, under its supervisor."""
    run(_tree, address, as_json)


async def _tree(address: str | None, as_json: bool) -> None:
    async with connect(address):
        branches = await survey(current_session())
    if as_json:
        say_json(branches)
    else:
        say(*table(("ACTOR", "STATE", "PID", "RESTARTS", "LAST DEATH"), *_branch_rows(branches, 0)))


def _branch_rows(branches: list[Branch], depth: int) -> Iterator[tuple[object, ...]]:
    for each in branches:
        label = "  " * depth + each.label
        yield label, each.state, each.pid, each.restarts or None, first_line(each.last_death)
        yield from _branch_rows(each.children, depth + 1)
