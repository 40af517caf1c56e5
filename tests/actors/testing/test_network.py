"""The testing kit as a user has it. Links under its faults are tested in tests/actors/remote."""

import signal
import subprocess
import sys

import pytest
import trio

import actors
from actors.testing import Limits, open_network
from tests.actors.calls.cast import Subject

pytestmark = pytest.mark.usefixtures("no_leaks")


async def seconds_for(call):
    began = trio.current_time()
    await call()
    return pytest.approx(trio.current_time() - began)


async def test_delay_is_one_way_and_can_be_set_for_a_pair(network, probe, autojump_clock):
    one, other = await network.add_host("one"), await network.add_host("other")
    near, far = await one.spawn(Subject, probe), await other.spawn(Subject, probe)
    await near.relay([far], "add")
    await far.add()
    network.delay(0.1)
    network.delay(0.3, one, other)
    assert await seconds_for(far.add) == 0.2
    assert await seconds_for(lambda: near.relay([far], "add")) == 0.8


async def test_cut_costs_a_reconnection(network, probe, autojump_clock):
    far = await (await network.add_host("far")).spawn(Subject, probe)
    network.delay(0.1)
    await far.add()
    network.cut("far")
    assert (await seconds_for(far.add)).expected > 0.4
    assert await seconds_for(far.add) == 0.2


async def test_partition_parts_only_its_pair(probe, autojump_clock):
    async with open_network(limits=Limits(unreachable_timeout=4)) as network:
        one, other = await network.add_host("one"), await network.add_host("other")
        near, far = await one.spawn(Subject, probe), await other.spawn(Subject, probe)
        network.partition(one, other)
        with trio.fail_after(6), pytest.raises(actors.RemoteError, match="ActorUnreachable"):
            await near.relay([far], "add")
        assert await far.add() == 1
        network.heal()
        assert await near.relay([far], "add") == 2


async def test_kill_ends_a_host_and_all_its_actors(network, probe, autojump_clock):
    host = await network.add_host("far")
    refs = [await host.spawn(Subject, probe) for _ in range(2)]
    network.kill(host)
    assert [await actors.wait_dead(ref) for ref in refs] == [actors.ProcessExited(signal=signal.SIGKILL)] * 2
    assert await probe.notes() == []
    with pytest.raises(actors.SpawnFailed):
        await host.spawn(Subject, probe)


async def test_host_exits_when_its_supervisor_gives_up(network, probe, autojump_clock):
    host = await network.add_host("far", max_restarts=0)
    await actors.tell((await host.spawn(Subject, probe)).refuse)
    await trio.sleep(1)
    assert host.supervisor.children() == []
    assert network.endpoint.outgoing_to(host.endpoint.address).close_reason.cause == actors.ProcessExited(
        code=1
    )


async def test_hosts_are_named_once(network):
    await network.add_host("far")
    for name in "far", "here", "Not a name":
        with pytest.raises(ValueError, match="unused name"):
            await network.add_host(name)
    with pytest.raises(ValueError, match="two different hosts"):
        network.cut("far", "elsewhere")


USERS_TESTS = """
import os
from contextlib import asynccontextmanager

import actors

stopped = []

class Greeter(actors.Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        stopped.append(True)

    async def greet(self) -> str:
        return "hello"

async def test_supervisor(supervisor, no_leaks):
    assert await (await supervisor.spawn(Greeter)).greet() == "hello"

def test_child_was_stopped():
    assert stopped == [True]

async def test_network(network, autojump_clock):
    assert await (await (await network.add_host("far")).spawn(Greeter)).greet() == "hello"

def test_leaky(no_leaks):
    os.pipe()
"""


def test_fixtures_are_found_in_another_project(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    (tmp_path / "conftest.py").write_text(
        "from actors.testing import check_process_leaks\n"
        "check_process_leaks.__wrapped__.__kwdefaults__['patience'] = 0\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-o", "trio_mode=true", "-p", "no:hypothesispytest"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "4 passed, 1 error" in output
    assert "ERROR at teardown of test_leaky" in output
    assert "LeakError" in output


async def test_a_paused_host_runs_nothing_until_it_is_resumed(network, probe, autojump_clock):
    host = await network.add_host("far")
    subject = await host.spawn(Subject, probe)
    assert await subject.add() == 1
    network.pause(host)
    await actors.tell(subject.add)
    with trio.move_on_after(5) as wait:
        await subject.add(0)
    assert wait.cancelled_caught
    network.resume(host)
    assert await subject.add() == 3


async def test_a_paused_host_can_be_killed_or_left(network, probe, autojump_clock):
    killed, left = await network.add_host("killed"), await network.add_host("left")
    subject = await killed.spawn(Subject, probe)
    await subject.add()
    network.pause(killed)
    network.pause(left)
    await trio.sleep(2)
    network.kill(killed)
    with pytest.raises(actors.ActorDied) as caught:
        await subject.add()
    assert not caught.value.may_have_run
