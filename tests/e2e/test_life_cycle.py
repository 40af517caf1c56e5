"""A cluster's life, as an operator sees it."""

import json
import os
import signal
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from runtime.base._home import Home
from tests.clusters import is_alive, sigkill
from tests.e2e.shell import FREE_PORTS, live_nodes, post, replica_pids, wait_until

KEEP = """
import trio, runtime
from app import Hidden

async def main():
    async with runtime.connect() as cluster:
        await cluster.spawn(Hidden, name="kept", detached=True, restart="permanent")

if __name__ == "__main__":
    trio.run(main)
"""
ASK = KEEP.replace(
    'await cluster.spawn(Hidden, name="kept", detached=True, restart="permanent")',
    'print(await (await cluster.lookup(Hidden, "kept")).pid())',
)


def labels(branches):
    return [label for each in branches for label in (each["label"], *labels(each["children"]))]


def processes_of(status):
    daemons = [status["head"]["pid"], *(each["pid"] for each in live_nodes(status))]
    return daemons + [child.pid for pid in daemons for child in psutil.Process(pid).children(recursive=True)]


def crash(pid):
    sigkill(pid)
    wait_until(lambda: not is_alive(pid))


def test_deploy_serve_heal_join_and_stop(shell, other_shell):
    greeting = shell.start()
    status = shell.status()
    address, url = status["head"]["address"], f"{status['http_url']}/echo/echo"
    assert address.startswith("ws://127.0.0.1:")
    assert status["http_url"] in greeting
    assert f"runtime start --address {address}" in greeting

    assert f"POST {url}" in shell.runtime("deploy", "app.py:Echo", "--replicas", "2").succeeds()
    assert post(url, {"text": "hello"}) == "hello"
    actors = labels(json.loads(shell.runtime("tree", "--json").succeeds()))
    kinds = [label.split("(")[0].split()[0] for label in actors]
    assert {"head", "Directory", "Controller", "node", "Agent", "Ingress", "Router"} <= set(kinds)
    assert kinds.count("Echo") == kinds.count("Replica") == 2

    before = replica_pids(shell.status(), "Echo")
    sigkill(min(before))
    assert post(url, {"text": "still here"}) == "still here"
    wait_until(lambda: len(replica_pids(shell.status(), "Echo") - {min(before)}) == 2)

    token = shell.runtime("token").succeeds().strip()
    assert token not in greeting
    joining = "start", "--address", address, "--resources", '{"far": 1}'
    other_shell.runtime(*joining, RUNTIME_TOKEN=token).succeeds()
    status = json.loads(
        other_shell.runtime("status", "--json", "--address", address, RUNTIME_TOKEN=token).succeeds()
    )
    near, far = live_nodes(status)
    assert far["resources"]["far"] == 1
    assert post(f"{far['http_url']}/echo/echo", {"text": "from afar"}) == "from afar"
    other_shell.runtime("stop").succeeds()
    assert not is_alive(far["pid"])
    assert is_alive(near["pid"])

    shell.runtime("undeploy", "Echo").succeeds()
    status = shell.status()
    assert status["deployments"] == []
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        post(url, {"text": "anyone?"})
    refusal.value.close()

    processes = processes_of(status)
    shell.runtime("stop").succeeds()
    assert not any(map(is_alive, processes))


def test_without_restarts_start_brings_back_only_what_has_crashed(shell, other_shell):
    (shell.folder / "cluster.toml").write_text("[settings]\nrestart_daemons = false\n")
    shell.start("--config", "cluster.toml")
    shell.runtime("deploy", "app:Echo", "--name", "parrot", "--route", "/say").succeeds()
    first = shell.status()
    [node], url = first["nodes"], f"{first['http_url']}/say/echo"
    assert post(url, {"text": "before"}) == "before"

    crash(first["head"]["pid"])
    assert post(url, {"text": "headless"}) == "headless"
    assert "a node is waiting for its head" in shell.runtime("start", "--host", "localhost").fails()
    assert "Started the head" in shell.start("--config", "cluster.toml")
    second = shell.status()
    assert second["head"]["pid"] != first["head"]["pid"]
    assert second["head"]["address"] == first["head"]["address"]
    assert second["nodes"] == [node]
    wait_until(lambda: replica_pids(shell.status(), "parrot") == replica_pids(first, "parrot"))

    crash(node["pid"])
    assert "Started the node" in shell.start()
    assert shell.status()["head"] == second["head"]
    assert post(url, {"text": "on a new node"}) == "on a new node"

    token = Home(shell.home).read_token()
    other_shell.runtime("start", "--address", first["head"]["address"], RUNTIME_TOKEN=token).succeeds()
    assert Home(shell.home).running("supervisor") == Home(other_shell.home).running("supervisor") == []


def test_stop_drains_and_the_next_start_restores(shell):
    (shell.folder / "keep.py").write_text(KEEP)
    (shell.folder / "ask.py").write_text(ASK)
    shell.start()
    shell.runtime("deploy", "app.py:Slow").succeeds()
    shell.python("keep.py").succeeds()
    before = shell.status()
    url, processes = f"{before['http_url']}/slow/work", processes_of(before)

    with ThreadPoolExecutor() as threads:
        answer = threads.submit(post, url, {})
        wait_until((shell.folder / "working").exists)
        stopping = shell.runtime("stop")
        wait_until(lambda: shell.status()["nodes"][0]["state"] == "draining")
        (shell.folder / "finish").touch()
        assert answer.result() == "finished"
    stopping.succeeds()
    assert not any(map(is_alive, processes))

    assert before["head"]["address"] in shell.start()
    assert post(url, {}) == "finished"
    assert is_alive(int(shell.python("ask.py").succeeds()))


def test_a_stop_that_cuts_a_request_says_so_and_leaves_an_event(shell):
    shell.start()
    shell.runtime("deploy", "app.py:Slow").succeeds()
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(post, f"{shell.status()['http_url']}/slow/work", {})
        wait_until((shell.folder / "working").exists)
        assert "cut short" in shell.runtime("stop", "--timeout", "1").succeeds()
        assert isinstance(answer.exception(), OSError)
    assert "before it had drained" in (shell.home / "logs" / "events.log").read_text()


def test_stop_kills_a_node_that_does_not_answer(shell):
    shell.start()
    status = shell.status()
    processes = processes_of(status)
    os.kill(status["nodes"][0]["pid"], signal.SIGSTOP)
    shell.runtime("stop", "--timeout", "0").succeeds()
    assert not any(map(is_alive, processes))


def test_two_starts_at_once_make_one_cluster(shell):
    jobs = [shell.runtime("start", *FREE_PORTS, RUNTIME_TOKEN="chosen by the user") for _ in range(2)]
    assert sorted("already running" in job.succeeds() for job in jobs) == [False, True]
    assert len(shell.status()["nodes"]) == 1
    assert shell.runtime("token").succeeds() == "chosen by the user\n"
