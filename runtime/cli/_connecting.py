"""Connecting to the cluster, to run a command or to complete one of its arguments."""

import functools
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import click
import trio

import actors
from runtime.cli._options import address_option
from runtime.cli._signals import run
from runtime.client._connect import connect
from runtime.client.session._session import ClusterSession, current_session

_ANSWER_SECONDS = 2.0
_NEEDS_NO_QUOTES = re.compile(r"[\w.+/-]+")


def with_session(command: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Give an async command the `--address` option, and run it with a session as its first argument."""

    async def connect_and_run(address: str | None, options: dict[str, Any]) -> None:
        async with connect(address):
            await command(current_session(), **options)

    @address_option
    @functools.wraps(command)
    def callback(address: str | None, **options: Any) -> None:
        run(connect_and_run, address, options)

    return callback


def complete_from_cluster(
    find: Callable[[ClusterSession], Awaitable[list[str]]],
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Make a completer that offers the names from `find`, or none if the cluster is slow or absent."""

    async def ask(address: str | None) -> list[str]:
        with trio.move_on_after(_ANSWER_SECONDS), suppress(actors.ActorError, ValueError):
            async with connect(address):
                return await find(current_session())
        return []

    def complete(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
        names = trio.run(ask, context.params.get("address"))
        return [name for name in names if name.startswith(start) and _NEEDS_NO_QUOTES.fullmatch(name)]

    return complete
