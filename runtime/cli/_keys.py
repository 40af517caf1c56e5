"""`runtime keys`. It reads the store, so it wakes no key and imports none of the user's code."""

import json
from datetime import timedelta
from typing import Any

import click

import actors
from actors.wire import as_readable
from runtime.base._checks import check_name
from runtime.base._text import first_line
from runtime.cli._connecting import with_session
from runtime.cli._options import json_option, whole_number
from runtime.cli._output import examples, say, say_json, table
from runtime.client.keyed._keys import delete_key, open_keys
from runtime.client.keyed._store import key_store_of
from runtime.client.session._session import ClusterSession
from runtime.model.keyed._contents import KeyContents
from runtime.model.keyed._keys import encode_key
from runtime.model.keyed._records import Pending

_ARGUMENTS_WIDTH = 60


@click.command(
    epilog=examples(
        "runtime keys rooms --prefix lo",
        "runtime keys rooms lobby  # its state, timers and posts",
        "runtime keys rooms lobby --delete",
        "runtime keys rooms --remove 17  # a timer or a post that keeps failing",
    )
)
@click.argument("name")
@click.argument("key", required=False)
@click.option("--prefix", default="", metavar="TEXT", help="List only the keys that begin with this.")
@click.option("--delete", is_flag=True, help="Delete KEY, with its state, timers and posts.")
@click.option(
    "--remove", type=whole_number(1, 2**63 - 1, "ID"), help="Remove the timer or post with this id."
)
@json_option
@with_session
async def keys(
    session: ClusterSession,
    name: str,
    key: str | None,
    prefix: str,
    delete: bool,
    remove: int | None,
    as_json: bool,
) -> None:
    """List a keyed deployment's keys, or show or delete one.

    It also works after `undeploy`. Put -- before a key that begins with a hyphen.
    """
    _check(name, key, prefix, delete, remove)
    store = await key_store_of(session)
    if remove is not None:
        if not await store.remove_pending(name, remove):
            raise actors.ActorNotFound(f"{name} has no timer or post with the id {remove}")
        done: dict[str, object] = {"removed": remove}
        say(json.dumps(done) if as_json else f"Removed {remove} from {name}.")
    elif key is None:
        await _list(session, name, prefix, as_json)
    elif (contents := await store.read_key(name, encode_key(key))) == KeyContents():
        raise actors.ActorNotFound(f"{name} has no key {key!r:.200}; `runtime keys` lists its keys")
    elif delete:
        await delete_key(session, name, key)
        say(json.dumps({"deleted": key}) if as_json else f"Deleted {key!r} from {name}.")
    elif as_json:
        say_json(_describe(key, contents))
    else:
        say(*_show(_describe(key, contents)))


def _check(name: str, key: str | None, prefix: str, delete: bool, remove: int | None) -> None:
    try:
        check_name(name)
        if key is not None:
            encode_key(key)
        if prefix:
            encode_key(prefix, "prefix")
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if delete and (key is None or remove is not None):
        raise click.UsageError("--delete needs a KEY, and cannot go with --remove")
    if prefix and (key is not None or remove is not None):
        raise click.UsageError("--prefix is for listing, so it cannot go with a KEY or --remove")


async def _list(session: ClusterSession, name: str, prefix: str, as_json: bool) -> None:
    """Print each key as it comes, because there may be millions."""
    is_first = True
    async with open_keys(session, name, prefix) as found:
        async for key in found:
            say(f"{'[' if is_first else ','} {json.dumps(key)}" if as_json else key)
            is_first = False
    if as_json:
        say("[]" if is_first else "]")
    elif is_first:
        say(f"{name} has no keys{' with that prefix' if prefix else ''}.", error=True)


def _describe(key: str, contents: KeyContents) -> dict[str, Any]:
    return {
        "key": key,
        "state": None if contents.state is None else as_readable(contents.state),
        "state_bytes": None if contents.state is None else len(contents.state),
        "timers": [_describe_message(each) for each in contents.pending if each.timer is not None],
        "posts": [_describe_message(each) for each in contents.pending if each.timer is None],
        "has_more": contents.has_more,
    }


def _describe_message(message: Pending) -> dict[str, Any]:
    return {
        "id": message.id,
        **({} if message.timer is None else {"name": message.timer}),
        "method": message.method,
        "arguments": as_readable(message.arguments) if message.arguments else "<too large to show>",
        "due_in": round(message.seconds, 3),
        "failures": message.attempts,
        "error": message.error,
    }


def _show(found: dict[str, Any]) -> list[str]:
    size = found["state_bytes"]
    lines = table(("Key", found["key"]), ("State", "none" if size is None else f"{size:,} bytes"))
    if size is not None:
        lines += ["", *json.dumps(found["state"], indent=2, ensure_ascii=False).split("\n")]
    columns = "METHOD", "ARGUMENTS", "DUE", "FAILURES", "ERROR"
    if timers := [(each["id"], each["name"], *_cells(each)) for each in found["timers"]]:
        lines += ["", *table(("TIMER", "NAME", *columns), *timers)]
    if posts := [(each["id"], *_cells(each)) for each in found["posts"]]:
        lines += ["", *table(("POST", *columns), *posts)]
    if found["has_more"]:
        lines += ["", "It has more timers or posts than are shown."]
    return lines


def _cells(message: dict[str, Any]) -> tuple[object, ...]:
    arguments = json.dumps(message["arguments"], ensure_ascii=False)
    if len(arguments) > _ARGUMENTS_WIDTH:
        arguments = f"{arguments[: _ARGUMENTS_WIDTH - 3]}..."
    seconds = message["due_in"]
    span = timedelta(seconds=round(min(abs(seconds), timedelta.max.days * 86_400)))
    due = f"in {span}" if seconds > 0 else f"{span} ago"
    return message["method"], arguments, due, message["failures"], first_line(message["error"])
