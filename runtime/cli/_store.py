"""`runtime store` and its commands. They open the store themselves, so no data passes through the cluster."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import sleep

import click

from runtime.base._home import Home
from runtime.base._secrets import PREVIOUS_TOKEN_VARIABLE
from runtime.base._settings import Settings
from runtime.cli._failures import BAD_INPUT, CommandFailed
from runtime.cli._interrupted import Interrupted
from runtime.cli._options import address_option
from runtime.cli._output import examples, say
from runtime.cli._signals import run
from runtime.client._connect import connect
from runtime.client.session._session import current_session
from runtime.model._cluster_file import load_config
from runtime.model._store_url import PostgresUrl
from runtime.services._key_store import StoreKeeperService
from runtime.store import _backup, _head_backup

_NOTICE_MARGIN_SECONDS = 1.0

_config_option = click.option(
    "--config",
    metavar="FILE",
    help="Use the store of this cluster.toml. [default: the running cluster's, or else RUNTIME_HOME's]",
)


@click.group(
    epilog=examples("runtime store backup cluster.backup", "runtime store restore cluster.backup"),
    invoke_without_command=True,
)
@click.pass_context
def store(context: click.Context) -> None:
    """Back up and restore keyed state and the head's store.

    A backup of SQLite can be restored to Postgres, and the other way.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@store.command(
    epilog=examples(
        "runtime store backup cluster.backup", "runtime store backup cluster.backup --config cluster.toml"
    )
)
@click.argument("file")
@_config_option
@address_option
def backup(file: str, config: str | None, address: str | None) -> None:
    """Write keyed state, deployments, actors, jobs and events to FILE. The cluster may be running."""
    (place, _), home = _find_store(config, address), Home.default()
    if isinstance(place, Path) and not (place.exists() or home.store.exists() or home.head_url()):
        raise CommandFailed(
            f"no cluster has run from {home.path}; set RUNTIME_HOME, or give --config", BAD_INPUT
        )
    with _cleaning_up_on_sigterm():
        counts = _backup.back_up(place, Path(file), home)
    what = _show(counts, has_head=bool(counts[_head_backup.STATE]))
    say(f"Wrote {what} from {home.path if isinstance(place, Path) else place} to {file}.")


@store.command(
    epilog=examples(
        "runtime store restore cluster.backup",
        "runtime store restore cluster.backup --replace --config cluster.toml",
    )
)
@click.argument("file")
@click.option("--replace", is_flag=True, help="Delete what the store has now.")
@click.option("--keys-only", is_flag=True, help="Leave the head's store as it is.")
@_config_option
@address_option
def restore(file: str, replace: bool, keys_only: bool, config: str | None, address: str | None) -> None:
    """Put the backup FILE into the store. While a head is running, this restores only keyed state."""
    (place, settings), home = _find_store(config, address), Home.default()
    has_asked_head = config is None and settings is not None
    restored = _backup.restore(
        place, Path(file), None if keys_only or has_asked_head else home, replace=replace
    )
    if settings is not None and restored.has_fenced_replicas:
        # Each replica asks the store this often. Until it has, it reads old states and its commits fail.
        sleep(settings.silence_timeout + _NOTICE_MARGIN_SECONDS)
    what = _show(restored.counts, has_head=restored.has_head)
    say(f"Restored {what} to {home.path if isinstance(place, Path) else place}.")
    if restored.counts[_head_backup.STATE] and not (restored.has_head or keys_only):
        say(
            "Warning: the cluster is running, so it keeps its own deployments, actors and jobs. To get the "
            "backup's, stop every head and restore again with --replace.",
            error=True,
        )
    if restored.lacks_token:
        say(
            "Warning: the backup's env_vars are encrypted with a token that this RUNTIME_HOME has not had. "
            f"Give that token to the first `runtime start` as RUNTIME_TOKEN or {PREVIOUS_TOKEN_VARIABLE}.",
            error=True,
        )


def _find_store(config: str | None, address: str | None) -> tuple[Path | PostgresUrl, Settings | None]:
    """Return the store, and the settings of any cluster that may be using it."""
    home = Home.default()
    if config is not None:
        found = load_config(config)
        return found.store or home.key_store, found.settings
    if address is not None or home.running("head"):
        url, settings = _ask_head(address)
        if url is None and (not home.running("head") or address not in (None, home.head_url())):
            raise CommandFailed(
                f"the store of {address} is a file on its head's machine; run this there, with its "
                "RUNTIME_HOME and no address"
            )
        return url or home.key_store, settings
    if last := home.postgres():
        raise CommandFailed(f"this cluster is stopped, and its store is {last}; give its --config", BAD_INPUT)
    return home.key_store, Settings() if home.running("node") else None


def _ask_head(address: str | None) -> tuple[PostgresUrl | None, Settings]:
    answers = []

    async def ask() -> None:
        async with connect(address):
            session = current_session()
            place = await StoreKeeperService.at(session.endpoint, session.head).peek()
            answers.append((place if isinstance(place, PostgresUrl) else None, session.settings))

    run(ask)
    return answers[0]


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _show(counts: Counter[str], *, has_head: bool) -> str:
    nouns = {_backup.STATES: "state", _backup.MESSAGES: "pending message"}
    if has_head:
        nouns = {_head_backup.DEPLOYMENTS: "deployment", _head_backup.JOBS: "job"} | nouns
    *others, last = (f"{counts[kind]:,} {noun}{'s' * (counts[kind] != 1)}" for kind, noun in nouns.items())
    return f"{', '.join(others)} and {last}"
