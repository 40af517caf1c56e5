"""`runtime completion`, and what the shell is offered for arguments."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress

import click
import trio
from click.shell_completion import CompletionItem, get_completion_class

import actors
from runtime.cli._help import examples
from runtime.cli._output import say
from runtime.client._connect import connect
from runtime.client.session._session import ClusterSession, current_session

_ANSWER_SECONDS = 2.0
_NEEDS_NO_QUOTES = re.compile(r"[\w.+/-]+")


@click.command(
    epilog=examples(
        "runtime completion bash > ~/.local/share/bash-completion/completions/runtime",
        "runtime completion zsh > ~/.zfunc/_runtime  # a folder on $fpath",
        "runtime completion fish > ~/.config/fish/completions/runtime.fish",
    )
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that makes Tab complete these commands."""
    dialect = get_completion_class(shell)
    assert dialect is not None
    say(*dialect(context.find_root().command, {}, "runtime", "_RUNTIME_COMPLETE").source().splitlines())


def complete_files(context: click.Context, parameter: click.Parameter, start: str) -> list[CompletionItem]:
    return [CompletionItem(start, type="file")]


def complete_from_cluster(
    find: Callable[[ClusterSession], Awaitable[list[str]]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """If the cluster is slow or not there, nothing is offered."""

    async def ask(address: str | None) -> list[str]:
        with trio.move_on_after(_ANSWER_SECONDS), suppress(actors.ActorError, ValueError):
            async with connect(address):
                return await find(current_session())
        return []

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        names = trio.run(ask, context.params.get("address"))
        return [name for name in names if name.startswith(start) and _NEEDS_NO_QUOTES.fullmatch(name)]

    return complete
