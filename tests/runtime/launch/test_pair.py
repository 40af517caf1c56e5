"""A head and a node that are forked from one interpreter."""

import signal
import subprocess
import sys

import psutil
import pytest
import trio

import runtime
from actors.wire import meters
from runtime.base._home import Home
from runtime.head.observe._collector import Collector
from runtime.launch._starter import open_head_and_node
from tests.clusters import eventually, is_alive, sigkill, wait_gone
from tests.runtime.cast import Counter

pytestmark = pytest.mark.usefixtures("no_leaks")


async def test_the_death_of_one_is_reported_and_spares_the_other(tmp_path):
    async with open_head_and_node(Home(tmp_path)) as (head, node):
        await eventually(lambda: head.process.pid and node.process.pid)
        head.process.send_signal(signal.SIGUSR2)
        assert await head.process.wait() == -signal.SIGUSR2
        assert not psutil.pid_exists(head.process.pid)
        assert is_alive(node.process.pid)
        await node.process.stdin.aclose()
        assert await node.process.wait() == 1


async def test_cancelling_during_the_imports_leaves_nothing(tmp_path):
    with trio.CancelScope() as scope:
        async with open_head_and_node(Home(tmp_path)) as (head, _):
            scope.cancel()
            await trio.sleep_forever()
    assert head.process.parent.returncode == -signal.SIGTERM


async def test_a_failed_import_is_reported(tmp_path, monkeypatch):
    (tmp_path / "msgpack.py").write_text("raise ImportError('this one is broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(runtime.ConfigError, match="The head did not start.*this one is broken"):
        async with runtime.open_cluster():
            pass


async def test_the_rehearsal_leaves_nothing_in_the_metrics(monkeypatch):
    monkeypatch.setattr(meters, "counts", {})  # This process is scraped too, and has run other tests.
    async with runtime.open_cluster(cpus=1) as cluster:
        await (await cluster.spawn(Counter)).add()
        session = cluster._session
        metrics = await Collector.at(session.endpoint, session.head).exposition()
    assert "actors_calls_total{" in metrics
    assert "actors_deaths_total{" not in metrics


async def test_a_cluster_outlives_their_parent_and_still_ends_with_its_block():
    async with runtime.open_cluster(cpus=1) as cluster:
        status = await cluster.status()
        daemons = status.head.pid, status.nodes[0].pid
        sigkill(parent := psutil.Process(status.head.pid).ppid())
        await wait_gone(parent)
        assert await (await cluster.spawn(Counter)).add() == 1
    assert not any(map(is_alive, daemons))


def test_the_daemons_import_nothing_large_that_an_idle_cluster_does_not_use(tmp_path):
    program = f"""
import sys, runtime.launch._pair, runtime.worker._rehearsal, runtime.head.__main__, runtime.node.__main__
from runtime.base._home import Home
from runtime.model._cluster_file import parse_scaling
home = Home({str(tmp_path)!r})
with home.register("head"):
    home.ensure_token(), home.running(), parse_scaling({{}})
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "runtime.head._tree" in modules
    large = {"asyncio", "cattrs", "click", "cloudpickle", "cryptography", "msgspec", "psutil", "uvicorn"}
    assert modules & {*large, "tomllib", "runtime.store._backup"} == set()
