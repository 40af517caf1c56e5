"""A cluster with the Linux-only calls turned off, as on a laptop with macOS. No Mac has run this."""

import json
import os
from pathlib import Path

import psutil
import pytest

from tests.clusters import is_alive, sigkill
from tests.e2e.shell import live_nodes, post, replica_pids, wait_until

PROGRAM = """
import os, signal
from dataclasses import dataclass

import numpy, trio

import actors, runtime
from runtime.base import _platform

@dataclass
class Count:
    value: int = 0

class Counter(actors.Actor, keyed=True):
    state: Count

    async def add(self) -> int:
        self.state.value += 1
        return self.state.value

class Worker(actors.Actor):
    async def reverse(self, data: bytes) -> bytes:
        return data[::-1]

    async def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    async def what_linux_tells(self) -> list:
        return [_platform._LINUX, _platform.pid_namespace()]

def total(array):
    array[0] += 1
    return float(array.sum()), os.environ["COLOUR"]

async def main():
    os.environ["COLOUR"] = "red"
    async with runtime.open_cluster() as cluster:
        worker = await cluster.spawn(Worker, restart="permanent")
        print(await worker.what_linux_tells())
        try:
            await worker.die()
        except actors.ActorDied as error:
            print("may have run:", error.may_have_run)
        data = os.urandom(3_000_000)
        print("reversed:", await worker.reverse(data) == data[::-1])
        async with cluster.share(numpy.ones(1_000_000)) as shared:
            print([await cluster.run(total, shared) for _ in range(2)])
        counter = runtime.with_key(await cluster.deploy(Counter), "a")
        print([await counter.add() for _ in range(2)])

if __name__ == "__main__":
    trio.run(main)
"""


@pytest.fixture(autouse=True)
def not_linux(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("not_linux")), prepend=os.pathsep)


def status_of(shell):
    """This process stamps processes as Linux does, so it would take the cluster's records for stale ones."""
    return json.loads(shell.runtime("status", "--json").succeeds())


def test_a_program_with_a_private_cluster(shell):
    (shell.folder / "program.py").write_text(PROGRAM)
    assert shell.python("program.py").succeeds().splitlines() == [
        "[False, '']",
        "may have run: True",
        "reversed: True",
        "[(1000001.0, 'red'), (1000001.0, 'red')]",
        "[1, 2]",
    ]


def test_a_cluster_serves_heals_and_leaves_nothing_behind(shell):
    shell.start()
    shell.runtime("deploy", "app.py:Echo").succeeds()
    status = status_of(shell)
    url = f"{status['http_url']}/echo/echo"
    assert post(url, {"text": "hello"}) == "hello"
    assert "Echo" in shell.runtime("inspect", "Echo").succeeds()

    [replica] = replica_pids(status, "Echo")
    sigkill(replica)
    assert post(url, {"text": "a new replica"}) == "a new replica"

    # Without Linux, the kernel does not end a node's workers with it.
    [node] = live_nodes(status)
    workers = [each.pid for each in psutil.Process(node["pid"]).children(recursive=True)]
    sigkill(node["pid"])
    wait_until(lambda: not any(map(is_alive, workers)))
    wait_until(lambda: replica_pids(status_of(shell), "Echo") - {*workers})
    assert post(url, {"text": "a new node"}) == "a new node"
    assert "ran" in shell.runtime("job", "submit", "--", "echo", "ran").succeeds()
    shell.runtime("stop").succeeds()
