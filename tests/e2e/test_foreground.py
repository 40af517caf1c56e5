"""Commands that stay in the foreground end what they started, however they are ended."""

import re
import signal

import pytest

from tests.clusters import is_alive, sigkill
from tests.e2e.shell import FREE_PORTS, post, replica_pids, wait_until


def served_url(job):
    job.wait_for("Stop with Ctrl-C.")
    return re.search(r"POST (\S+)", job.output)[1]


def test_serve_starts_a_private_cluster_and_shows_the_replicas_output(shell):
    job = shell.runtime("serve", "app.py:Echo", "--replicas", "2", "--route", "/x", "--http-port", "0")
    url = served_url(job)
    assert url.endswith("/x/echo")
    assert post(url, {"text": "hello"}) == "hello"
    job.wait_for("] heard hello")
    processes = job.descendants()
    job.ctrl_c()
    job.succeeds()
    assert not any(is_alive(each.pid) for each in processes)
    assert not any(shell.temporary.iterdir())


def test_serve_exits_when_its_cluster_is_stopped(shell):
    shell.start()
    job = shell.runtime("serve", "app.py:Echo")
    served_url(job)
    shell.runtime("stop").succeeds()
    assert "the cluster was stopped" in job.fails()


@pytest.mark.usefixtures("no_leaks")
class TestServeOnARunningCluster:
    def test_it_undeploys_on_sigterm(self, running):
        job = running.runtime("serve", "app.py:Echo")
        assert post(served_url(job), {"text": "hello"}) == "hello"
        job.process.terminate()
        job.succeeds()
        assert running.status()["deployments"] == []

    def test_it_leaves_other_deployments_of_its_name_alone(self, running):
        job = running.runtime("serve", "app.py:Echo", "--name", "shared")
        served_url(job)
        running.runtime("deploy", "app.py:Hidden", "--name", "shared").succeeds()
        assert "removed or replaced" in job.fails()
        replicas = replica_pids(running.status(), "shared")
        assert "already exists" in running.runtime("serve", "app.py:Echo", "--name", "shared").fails()
        assert replicas and all(map(is_alive, replicas))
        running.runtime("undeploy", "shared").succeeds()

    @pytest.mark.parametrize("command", ["serve", "deploy"])
    def test_ctrl_c_while_a_replica_starts(self, running, command):
        marker = running.folder / "starting"
        marker.unlink(missing_ok=True)
        job = running.runtime(command, "app.py:NeverReady")
        pid = int(wait_until(lambda: marker.exists() and marker.read_text()))
        job.ctrl_c()
        assert job.fails() == "Interrupted.\n"
        wait_until(lambda: not is_alive(pid) and not running.status()["deployments"])


@pytest.mark.parametrize("ending", ["ctrl-c", "sigterm", "stop"])
def test_block_ends_what_it_started(shell, ending):
    job = shell.runtime("start", *FREE_PORTS, "--block")
    job.wait_for("Started")
    processes = job.descendants()
    {"ctrl-c": job.ctrl_c, "sigterm": job.process.terminate, "stop": lambda: shell.runtime("stop")}[ending]()
    job.succeeds()
    assert not any(is_alive(each.pid) for each in processes)


@pytest.mark.parametrize("role", ["head", "node"])
def test_block_fails_when_a_daemon_dies(shell, role):
    job = shell.runtime("start", *FREE_PORTS, "--block")
    job.wait_for("Started")
    pids = dict(re.findall(r"the (\w+) \(pid (\d+)\)", job.output))
    sigkill(int(pids[role]))
    assert f"the {role} died (signal 9)" in job.fails()
    assert not any(is_alive(int(pid)) for pid in pids.values())


@pytest.mark.parametrize("command", [("start", *FREE_PORTS), ("serve", "app.py:Echo", "--http-port", "0")])
def test_ctrl_c_while_the_daemons_start(shell, command):
    job = shell.runtime(*command)
    wait_until(lambda: any(shell.home.glob("logs/node.log")) or any(shell.temporary.glob("*/logs/node.log")))
    processes = job.descendants()
    job.ctrl_c()
    assert job.fails() == "Interrupted.\n"
    assert job.wait() == 128 + signal.SIGINT
    assert not any(is_alive(each.pid) for each in processes)
    assert not any(shell.temporary.iterdir())
