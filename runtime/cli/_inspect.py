"""`runtime tree` and `runtime inspect`: which actors are running, and what each one is doing."""

from collections.abc import Iterator

import click

from actors.wire import RunningCall, StackFrame
from runtime.base._text import first_line
from runtime.cli._connecting import with_session
from runtime.cli._options import json_option
from runtime.cli._output import examples, say, say_json, table
from runtime.cli._progress import progress
from runtime.client.observe._inspection import Inspection, inspect_actors
from runtime.client.observe._survey import Branch, survey
from runtime.client.session._session import ClusterSession

_STATES = {
    "stuck": "stuck (its loop does not answer)",
    "unreachable": "unreachable (its node does not answer)",
}


@click.command(epilog=examples("runtime tree", "runtime tree --json --address ws://10.0.0.5:7420"))
@with_session
@json_option
async def tree(session: ClusterSession, as_json: bool) -> None:
    """Show every actor in the cluster, under its supervisor."""
    branches = await survey(session)
    if as_json:
        say_json(branches)
    else:
        say(*table(("ACTOR", "STATE", "PID", "RESTARTS", "LAST DEATH"), *_branch_rows(branches, 0)))


def _branch_rows(branches: list[Branch], depth: int) -> Iterator[tuple[object, ...]]:
    for each in branches:
        label = "  " * depth + each.label
        yield label, each.state, each.pid, each.restarts or None, first_line(each.last_death)
        yield from _branch_rows(each.children, depth + 1)


@click.command(
    epilog=examples("runtime inspect counter", "runtime inspect --json embed # every replica of a deployment")
)
@click.argument("actor")
@with_session
@json_option
async def inspect(session: ClusterSession, actor: str, as_json: bool) -> None:
    """Show an actor's mailbox, its running calls and their stacks, also when its loop is stuck.

    ACTOR is a name, a class, a label from `runtime tree`, the start of an id, or a deployment.
    """
    async with progress(f"Waiting for {actor} to answer"):
        found = await inspect_actors(session, actor)
    if as_json:
        say_json(found)
    else:
        say(*[line for each in found for line in ("", *describe_inspection(each))][1:])


def describe_inspection(found: Inspection) -> Iterator[str]:
    place = [f"{name} {value}" for name, value in (("pid", found.pid), ("node", found.node)) if value]
    yield f"{found.label}: {', '.join([_STATES.get(found.state, found.state), *place])}"
    yield from _indented(_describe_work(found))


def _describe_work(found: Inspection) -> Iterator[str]:
    if found.last_death is not None:
        yield f"Restarts: {found.restarts}; last death: {first_line(found.last_death)}"
    if found.mailbox_depth:
        methods = ", ".join(f"{count} {method}" for method, count in found.waiting.items())
        wait = f"for up to {found.longest_wait_seconds:.1f} s"
        yield f"Mailbox: {found.mailbox_depth} waiting ({methods}), {wait}"
    elif found.mailbox_depth == 0:
        yield "Mailbox: empty"
    elif found.state == "stuck":
        yield "Mailbox: cannot be read, as the process runs no Python"
    if found.unanswered is not None:
        yield f"Sent and unanswered: {found.unanswered}, counting calls that it has yet to read"
    if found.running is not None:
        yield f"Running: {found.running}, with concurrency {found.concurrency}"
    for call in found.calls:
        yield from _indented(_describe_call(call))
    if (unshown := (found.running or 0) - len(found.calls)) > 0:
        yield f"  ... and {unshown} newer calls"
    for thread in found.threads:
        yield f"Thread {thread.name}:"
        yield from _describe_stack(thread.stack)
    for child in found.children:
        yield f"In the same process, {child.label}:"
        yield from _indented(_describe_work(child))


def _describe_call(call: RunningCall) -> Iterator[str]:
    age = "" if call.seconds is None else f", {call.seconds:.1f} s old, request {call.request_id}"
    key = "" if call.key is None else f", key {call.key!r:.200}"
    yield f"{call.method}{key}{age}{', BLOCKING THE LOOP' if call.blocks_loop else ''}"
    yield from _describe_stack(call.stack)
    for stack in call.subtasks:
        yield "  In a task of its own:"
        yield from _indented(_describe_stack(stack))


def _describe_stack(stack: list[StackFrame]) -> Iterator[str]:
    for frame in stack:
        yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
        if frame.code:
            yield f"    {frame.code}"


def _indented(lines: Iterator[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
