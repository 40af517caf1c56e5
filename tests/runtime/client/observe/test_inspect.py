import json
import os
from contextlib import suppress
from functools import partial

import pytest
import trio

import actors
import runtime
from runtime.cli._inspect import describe_inspection
from runtime.client.observe._inspection import inspect_actors
from tests.clusters import eventually
from tests.e2e.shell import wait_until
from tests.runtime.cli.conftest import command, shared_home
from tests.runtime.client.observe.cast import Slow, Unready

__all__ = ["command", "shared_home"]


async def inspect_until(cluster, query, condition):
    """On a busy machine, a healthy worker can be too slow to answer, and a stuck one to take a signal."""

    async def look():
        with suppress(actors.ActorNotFound):
            found = await inspect_actors(cluster._session, query)
            return condition(*found) and found

    return await eventually(look, 60)


def functions(stack):
    return [frame.function for frame in stack]


async def test_each_replica_with_its_mailbox_and_calls(cluster, tmp_path):
    slow = runtime.with_key(await cluster.deploy(Slow, name="slow", replicas=2, max_ongoing=5), "one")
    async with actors.open_background() as nursery:
        with actors.use_request_id("r1"):
            nursery.start_soon(slow.wait, tmp_path / "flag")
        await eventually((tmp_path / "flag").exists)
        for _ in range(2):
            nursery.start_soon(slow.ping)
        found = await inspect_until(
            cluster, "slow", lambda *all: {one.mailbox_depth for one in all} == {0, 2}
        )
    busy = max(found, key=lambda each: each.mailbox_depth)
    [call] = busy.calls
    assert (busy.waiting, busy.running, call.method, call.request_id) == ({"ping": 2}, 1, "wait", "r1")
    assert (functions(call.stack), *map(functions, call.subtasks)) == (["wait"], ["_wait_in_a_task"])
    assert "Mailbox: 2 waiting (2 ping)" in "\n".join(describe_inspection(busy))


async def test_a_blocked_loop_and_a_held_gil(cluster, tmp_path):
    slow, flag = await cluster.spawn(Slow, name="stuck"), tmp_path / "flag"
    async with trio.open_nursery() as nursery:
        with actors.use_request_id("r2"):
            nursery.start_soon(slow.block_loop, flag)
        await eventually(flag.exists)
        nursery.start_soon(slow.ping)
        [found] = await inspect_until(cluster, "stuck", lambda one: one.calls and one.unanswered == 2)
        flag.unlink()
    [call] = found.calls
    assert (found.state, call.request_id, call.blocks_loop) == ("stuck", "r2", True)
    assert functions(call.stack)[0] == "block_loop"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(slow.hold_gil, flag)
        await eventually(flag.exists)
        [found] = await inspect_until(
            cluster, "stuck", lambda one: one.threads and one.threads[0].stack and one.unanswered == 1
        )
        flag.unlink()
    assert (found.state, found.mailbox_depth) == ("stuck", None)
    assert [functions(thread.stack) for thread in found.threads] == [["hold_gil"]]


async def test_an_actor_that_does_not_finish_starting(cluster, tmp_path):
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(cluster.spawn, Unready, tmp_path / "flag"))
        await eventually((tmp_path / "flag").exists)
        [found] = await inspect_until(cluster, "Unready", lambda one: one.calls)
    assert found.state == "starting"
    assert found.calls[0].stack[-1].code == "await trio.sleep_forever()"


async def test_an_actor_inside_a_script(cluster):
    async with actors.open_supervisor() as supervisor:
        await supervisor.spawn(Slow, name="at-home")
        [found] = await inspect_until(cluster, "at-home", bool)
    assert (found.label, found.pid, found.mailbox_depth) == ("Slow(at-home)", os.getpid(), 0)


@pytest.mark.usefixtures("shared_home")
def test_the_command(command):
    [found] = json.loads(wait_until(lambda: command("inspect", "--json", "Directory")[1]))
    assert (found["label"], found["state"], found["concurrency"]) == (
        "Directory(directory)",
        "running",
        10**6,
    )
    code, _, err = command("inspect", "nobody")
    assert code == 6 and "no living actor matches 'nobody'" in err
