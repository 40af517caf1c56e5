"""Environments on a real node. Its agent and warm fork servers outlast a test, so it is not shared."""

import inspect
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import sniffio
import trio

import actors
from actors.testing import check_process_leaks
from runtime import Env, EnvSetupFailed
from runtime.client.observe._survey import survey
from tests.clusters import eventually, rig_in_thread, sigkill, walk
from tests.runtime.node.envs.cast import Probe, evaluate, shell
from tests.runtime.node.envs.packages import PASSWORD, make_wheel

pytestmark = pytest.mark.xdist_group("envs")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """Its caches are too small for anything that is not in use."""
    settings = {"env_cache_size": 1, "code_cache_size": 1, "env_retry_timeout": 60}
    with check_process_leaks(), rig_in_thread(tmp_path_factory.mktemp("envs"), {"CPU": 2}, **settings) as rig:
        yield rig


@pytest.fixture
async def cluster(rig):
    async with rig.connect() as connected:
        yield connected


def from_index(index, name, **variables):
    only_this = {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": index.url, "UV_NO_CONFIG": "1"}
    no_others = dict.fromkeys(["PIP_EXTRA_INDEX_URL", "PIP_FIND_LINKS", "UV_EXTRA_INDEX_URL", "UV_INDEX"], "")
    return Env(pip=[name], env_vars=only_this | no_others | variables)


def logs_of(rig):
    return "".join(path.read_text() for path in rig.home.logs.glob("*.log"))


def holding(rig, module):
    return [each.parents[3] for each in rig.home.envs.glob(f"[!.]*/lib/*/site-packages/{module}.py")]


async def find_agent(cluster):
    branches = walk(await survey(cluster._session))
    [keeper] = [each for each in branches if each.label.startswith("EnvAgentKeeper")]
    return keeper.children[0] if keeper.children else None


async def test_200_tasks_wait_for_an_agent_that_starts_late(rig, cluster, tmp_path):
    env = Env(pip=[make_wheel(tmp_path, "late", source="N = 1000")])
    fork_server = await cluster.run(evaluate, "os.getppid()")
    agent, log = await find_agent(cluster), rig.home.logs / "node.log"
    retries = log.read_text().count("asking the environment agent again")

    async def resume():
        await eventually(lambda: log.read_text().count("asking the environment agent again") > retries)
        os.kill(fork_server, signal.SIGCONT)

    async def run(number):
        results.append(await cluster.run(evaluate, f"late.N + {number}", "late", env=env))

    results = []
    os.kill(fork_server, signal.SIGSTOP)
    try:
        if agent is not None:
            sigkill(agent.pid)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(resume)
            for number in range(200):
                nursery.start_soon(run, number)
    finally:
        os.kill(fork_server, signal.SIGCONT)
    assert sorted(results) == list(range(1000, 1200))
    assert len(holding(rig, "late")) == 1
    assert (await find_agent(cluster)).pid not in (rig.nodes[0].pid, fork_server)


async def test_two_versions_of_a_package_on_one_node(rig, cluster, tmp_path):
    sources = {"1": "def f(x): return x + 1", "2": "def f(x): return x * 10"}
    wheels = [str(make_wheel(tmp_path, "twin", *each)) for each in sources.items()]
    old, new = [await cluster.spawn(Probe, env=Env(pip=[wheel])) for wheel in wheels]
    assert (await old.evaluate("twin.f(5)", "twin"), await new.evaluate("twin.f(5)", "twin")) == (6, 50)
    assert await old.ask_child(None, "twin.f(5)", "twin") == 6
    assert await old.ask_child({"pip": wheels[1:]}, "twin.f(5)", "twin") == 50
    assert await old.ask_child({"pip": []}, "importlib.util.find_spec('twin')") is None
    assert await new.evaluate("""shell("python -c 'import twin; print(twin.f(5))'")""") == "50"

    deleted = Path(await old.evaluate("sys.prefix", "sys"))
    await actors.stop(old)
    shutil.rmtree(deleted)
    assert await cluster.run(evaluate, "twin.f(7)", "twin", env=Env(pip=wheels[:1])) == 8
    assert len(holding(rig, "twin")) == 2


SELF_PORTRAIT = (
    "[os.path.realpath(each) for each in (sys.prefix, os.path.dirname(sys.executable), "
    "__import__('sysconfig').get_path('purelib'), *__import__('site').getsitepackages(), "
    "*(each for each in sys.path if each.endswith('site-packages')))]"
)


async def test_only_what_comes_too_late_for_a_fork_costs_a_fork_server(cluster, tmp_path):
    plain_server = await cluster.run(evaluate, "os.getppid()")
    # The node has an iniconfig, but no fork server imports it. Each has imported sniffio.
    adding = await cluster.spawn(Probe, env=Env(pip=[make_wheel(tmp_path, "iniconfig", "99", "N = 1")]))
    assert await adding.evaluate("iniconfig.N, os.getppid()", "iniconfig") == (1, plain_server)
    command = f'python -c "import os, sys; print({SELF_PORTRAIT})"'
    started_afresh = await adding.evaluate(f"shell({command!r})")
    assert str(await adding.evaluate(SELF_PORTRAIT, "sys")) == started_afresh

    source = inspect.getsource(sniffio._impl) + "N = 2"
    replacing = await cluster.spawn(Probe, env=Env(pip=[make_wheel(tmp_path, "sniffio", "99", source)]))
    assert await replacing.evaluate("sniffio.N", "sniffio") == 2


async def test_twenty_requests_outlast_the_first_caller_the_installer_and_the_agent(
    rig, cluster, index, capsys
):
    make_wheel(index.folder, "shared", source="import os; N = os.environ['N']")
    bystander = await cluster.spawn(Probe)
    seen, first = [], trio.CancelScope()

    async def spawn(number, scope):
        with scope:
            actor = await cluster.spawn(Probe, env=from_index(index, "shared", N=str(number % 4)))
            seen.append(await actor.evaluate("shared.N", "shared"))

    async def kill(victim):
        before = index.requests
        sigkill(victim)
        await eventually(lambda: index.requests > before, 60)
        assert not holding(rig, "shared")

    index.answering.clear()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(spawn, 0, first)
        await eventually(lambda: index.requests, 60)
        for number in range(1, 20):
            nursery.start_soon(spawn, number, trio.CancelScope())
        await eventually(lambda: "Building the environment" in capsys.readouterr().err)
        agent = await eventually(lambda: find_agent(cluster))
        first.cancel()
        [installer] = psutil.Process(agent.pid).children()
        await kill(installer.pid)
        await kill(agent.pid)
        assert await bystander.evaluate("1 + 1") == 2
        index.answering.set()
    assert sorted(seen) == sorted(str(number % 4) for number in range(1, 20))
    assert len(holding(rig, "shared")) == 1
    await eventually(lambda: not list(rig.home.envs.glob(".drafts/*")))
    assert (await eventually(lambda: find_agent(cluster))).restarts == agent.restarts + 1
    assert capsys.readouterr().err.count("+ shared==1.0") == 1
    assert PASSWORD not in logs_of(rig)


async def test_a_source_that_fails_once_and_is_then_slower_than_start_timeout(rig, cluster, index):
    env = from_index(index, "flaky", SECRET="a-secret-value")
    with pytest.raises(EnvSetupFailed, match="flaky was not found") as caught:
        await cluster.run(evaluate, "1", env=env)
    assert index.requests == 1

    async def open_gate():
        await eventually(lambda: index.requests > 1, 60)
        await trio.sleep(8.5)
        index.answering.set()

    make_wheel(index.folder, "flaky", source="N = 1")
    index.answering.clear()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_gate)
        async with cluster.open_pool(Probe, env=env, start_timeout=8) as pool:
            assert await pool.evaluate("flaky.N", "flaky") == 1
            shown = f"{caught.value} {logs_of(rig)} {await cluster.status()}"
    assert PASSWORD not in shown and "a-secret-value" not in shown


async def test_a_real_package_is_pinned_until_its_fork_server_gives_way(rig, cluster):
    actor = await cluster.spawn(Probe, env=Env(pip=["emoji"]))
    assert await actor.evaluate("emoji.emojize(':thumbs_up:')", "emoji") == "👍"
    venv = Path(await actor.evaluate("sys.prefix", "sys"))
    await actors.stop(actor)
    # This variable does nothing in a process that has already started.
    hashes = set()
    for seed in "1231":
        assert venv.exists()
        actor = await cluster.spawn(Probe, env=Env(env_vars={"PYTHONHASHSEED": seed}))
        hashes.add(await actor.evaluate("hash('a')"))
        await actors.stop(actor)
    assert len(hashes) == 3
    await actors.stop(await cluster.spawn(Probe, env=Env(env_vars={"PYTHONHASHSEED": "4"})))
    await eventually(lambda: not venv.exists())


async def test_files_reach_the_worker_and_stay_while_it_lives(rig, cluster, tmp_path):
    (app := tmp_path / "app").mkdir()
    (app / "local.py").write_text("TEXT = open('data.txt').read()")
    (app / "data.txt").write_text("first")
    (tmp_path / "library").mkdir()
    (tmp_path / "library/__init__.py").write_text("N = 1")
    (tmp_path / "single.py").write_text("from library import N")
    env = Env(working_dir=app, py_modules=[tmp_path / "library", tmp_path / "single.py"])
    actor = await cluster.spawn(Probe, env=env)
    copy = Path(await actor.evaluate("os.getcwd()"))
    assert copy.parent == rig.home.code

    (app / "data.txt").write_text("second")
    command = f"{sys.executable} -c 'import local; print(local.TEXT)'"
    assert await cluster.run(shell, command, env=Env(working_dir=app)) == "second"
    assert await actor.evaluate("local.TEXT", "local") == "first"
    assert await actor.evaluate("single.N", "single") == 1

    await actors.stop(actor)
    (app / "data.txt").write_text("third")
    await cluster.spawn(Probe, env=Env(working_dir=app))
    await eventually(lambda: not copy.exists())


def test_a_job_has_its_packages_or_says_why_it_never_started(rig, command, monkeypatch, tmp_path):
    monkeypatch.setenv("RUNTIME_HOME", str(rig.home.path))
    wheel = make_wheel(tmp_path, "hired", source="def main(): print('at work')", command="hired")
    code, output, errors = command("job", "submit", "--pip", wheel, "hired")
    assert (code, output) == (0, "at work\n")
    assert "+ hired==1.0" in errors

    code, _, errors = command("job", "submit", "--pip=--no-index", "--pip", "absent", "true")
    id = re.search(r"job (\w+) failed: its environment could not be built", errors)[1]
    assert code == 7
    code, output, errors = command("job", "logs", id)
    assert (code, output) == (0, "")
    assert re.search("never started: .*absent", errors)


SESSION = """
from __future__ import annotations
import dataclasses, enum, trio, actors, runtime

class Unit(enum.Enum):
    METRE = 1

@dataclasses.dataclass
class Point:
    x: int
    unit: Unit = Unit.METRE

class TooFar(Exception): ...

class Walker(actors.Actor, concurrency=2):
    @actors.idempotent
    async def step(self, start: Point) -> list[Point]:
        if start.x > LIMIT:
            raise TooFar(start.x)
        return [dataclasses.replace(start, x=double(start.x))]

def double(x):
    return 2 * x

LIMIT = 10

async def main():
    async with runtime.connect() as cluster:
        walker = await cluster.spawn(Walker)
        assert await walker.step(Point(2)) == [Point(4)]
        try:
            await walker.step(Point(11))
        except TooFar:
            print(await cluster.run(lambda point: double(point.x), Point(21)))

trio.run(main)
"""


def test_definitions_from_the_repl(rig, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(rig.home.path))
    done = subprocess.run([sys.executable, "-i"], input=SESSION, capture_output=True, text=True, timeout=100)
    assert done.stdout == "42\n", done.stderr
