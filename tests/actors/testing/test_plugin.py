"""The plug-in as a user's project gets it, in a pytest process of its own."""

import re
import subprocess
import sys

import pytest

import actors
from actors._base.failures import failure_listeners
from tests.clusters import eventually

TESTS = """
import pytest, actors

class Checker(actors.Actor):
    async def check(self, number: int) -> int:
        assert number > 0, "not positive"
        return number

@MARK
async def test_passes(no_leaks, supervisor, network):
    ref = await supervisor.spawn(Checker)
    assert await ref.check(1) == 1
    with pytest.raises(AssertionError):
        await ref.check(0)
    await actors.kill(ref)
    host = await network.add_host("far")
    far = await host.spawn(Checker)
    assert await far.check(2) == 2
    network.kill(host)
    with pytest.raises(actors.ActorDied):
        await far.check(2)

def test_synchronous(supervisor):
    assert supervisor.spawn(Checker).check(1) == 1

@MARK
async def test_crashes(supervisor):
    await actors.tell((await supervisor.spawn(Checker)).check, 0)

@MARK
async def test_crashes_on_a_host(network):
    ref = await (await network.add_host("far")).spawn(Checker)
    await actors.tell(ref.check, 0)
    await actors.wait_dead(ref, 1)

@pytest.mark.actors_fail_on_crash(False)
@MARK
async def test_expects_a_crash(supervisor):
    await actors.tell((await supervisor.spawn(Checker)).check, 0)
"""
CRASHING = {"test_crashes", "test_crashes_on_a_host"}


@pytest.mark.parametrize(
    ("mark", "options", "failing"),
    [
        ("pytest.mark.trio", "-p no:asyncio", set()),
        ("(lambda test: test)", "-p no:asyncio -o trio_mode=true -o actors_fail_on_crash=true", CRASHING),
        ("pytest.mark.asyncio", "-o actors_fail_on_crash=true", CRASHING),
        ("(lambda test: test)", "-p no:trio -o asyncio_mode=auto -o actors_fail_on_crash=true", CRASHING),
    ],
)
def test_the_fixtures_and_the_switch(tmp_path, mark, options, failing):
    (tmp_path / "test_project.py").write_text(TESTS.replace("MARK", mark))
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-p", "no:hypothesispytest"]
    output = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True).stdout
    assert "collected 5 items" in output
    assert "skipped" not in output
    assert set(re.findall(r"^(?:FAILED|ERROR) \S+::(\w+)", output, re.MULTILINE)) == failing, output
    assert ("crashed with AssertionError: not positive" in output) == bool(failing)


BETWEEN_PHASES = """
from actors._base.failures import announce_failure

def pytest_runtest_logreport(report):
    if report.when == "call":
        announce_failure("Checker crashed", "")
"""


def test_a_crash_between_the_test_and_its_teardown_is_not_missed(tmp_path):
    (tmp_path / "conftest.py").write_text(BETWEEN_PHASES)
    (tmp_path / "test_project.py").write_text("def test_nothing(): pass")
    command = [sys.executable, "-m", "pytest", "-o", "actors_fail_on_crash=true"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 passed, 1 error" in output
    assert "Checker crashed" in output


class Checker(actors.Actor):
    async def check(self) -> None:
        raise AssertionError("not positive")


async def test_a_crash_in_a_worker_is_announced_to_the_process_that_told_it(cluster):
    ref, heard = await cluster.spawn(Checker), {}
    failure_listeners.append(heard.setdefault)
    try:
        await actors.tell(ref.check)
        await eventually(lambda: heard)
    finally:
        failure_listeners.remove(heard.setdefault)
    [(summary, traceback)] = heard.items()
    assert summary.endswith("crashed with AssertionError: not positive")
    assert "in check" in traceback
