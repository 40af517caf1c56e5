"""A head or node agent that dies is started again, until someone stops it."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
from functools import partial

import psutil
import trio

import runtime
from actors.wire import parse_url
from runtime.base._home import Home
from tests.clusters import is_alive, sigkill
from tests.e2e.shell import FREE_PORTS, is_ready, live_nodes, post, replica_pids, wait_until
from tests.runtime.cast import Counter


def pid_of(shell, role):
    return next((each.pid for each in Home(shell.home).running(role)), None)


def crash(shell, role):
    sigkill(pid := pid_of(shell, role))
    wait_until(lambda: not is_alive(pid))
    return pid


def ports_of(pid):
    return {each.laddr.port for each in psutil.Process(pid).net_connections() if each.status == "LISTEN"}


def events_of(shell):
    lines = (shell.home / "logs/events.log").read_text().splitlines()[1:]
    return [json.loads(line)["text"] for line in lines]


def test_daemons_return_with_their_ports_and_settings_until_they_are_stopped(shell, other_shell):
    # With this timeout, only the successor's report can bring back the dead agent's work.
    (shell.folder / "cluster.toml").write_text("[settings]\nnode_timeout = 600\n")
    shell.start("--config", "cluster.toml")
    shell.runtime("deploy", "app.py:Echo").succeeds()
    home, first = Home(shell.home), shell.status()
    [node], url, ports = first["nodes"], f"{first['http_url']}/echo/echo", ports_of(first["head"]["pid"])

    async def call_across_a_crash():
        async with runtime.connect(home.head_url(), token=home.read_token()) as cluster:
            counter = await cluster.spawn(Counter)
            sigkill(first["head"]["pid"])
            assert [await counter.add() for _ in range(100)] == list(range(1, 101))
            assert await (await cluster.spawn(Counter)).add() == 1
            assert cluster._session.settings.node_timeout == 600

    trio.run(call_across_a_crash)
    crash(shell, "head")
    assert "already running" in shell.start("--config", "cluster.toml")
    assert ports_of(pid_of(shell, "head")) == ports
    assert replica_pids(shell.status(), "Echo") == replica_pids(first, "Echo")
    assert any("died (signal 9), and has been restarted" in each for each in events_of(shell))

    joining, token = ("start", "--address", home.head_url(), "--cpus", "0"), home.read_token()
    other_shell.runtime(*joining, RUNTIME_TOKEN=token).succeeds()
    crash(other_shell, "node")
    assert "has just been restarted" in other_shell.runtime(*joining, RUNTIME_TOKEN=token).succeeds()
    assert len(live_nodes(shell.status())) == 2
    # A SIGKILL that follows a SIGTERM only hurries the stop.
    supervisor, joined = pid_of(other_shell, "supervisor"), pid_of(other_shell, "node")
    os.kill(first_head := pid_of(shell, "head"), signal.SIGSTOP)
    os.kill(joined, signal.SIGTERM)
    wait_until(
        lambda: '"is_stopping": true' in Home(other_shell.home).running("supervisor")[0].details["node"]
    )
    crash(other_shell, "node")
    wait_until(lambda: not is_alive(supervisor))
    assert Home(other_shell.home).running() == []
    os.kill(first_head, signal.SIGCONT)

    crash(shell, "node")
    wait_until(
        lambda: f"restarted as node {live_nodes(shell.status())[0]['id']}" in "".join(events_of(shell))
    )
    assert post(url, {"text": "back"}) == "back"
    assert live_nodes(shell.status())[0]["grpc_address"] == node["grpc_address"]

    # As in a reboot, all of them die together.
    for role in "supervisor", "head", "node":
        crash(shell, role)
    shell.start("--config", "cluster.toml")
    wait_until(lambda: is_ready(first["http_url"]))
    assert len(replica_pids(shell.status(), "Echo")) == 1
    assert post(url, {"text": "rebooted"}) == "rebooted"

    # The node returns while its head is away for good, and the next start finds it waiting.
    os.kill(head := pid_of(shell, "head"), signal.SIGTERM)
    wait_until(lambda: not is_alive(head))
    logs = shell.runtime("logs", "Echo")
    assert "heard rebooted" in logs.succeeds()
    assert "no head answers" in logs.errors
    crash(shell, "node")
    assert re.match(r"Started the head \(pid \d+\)\.", shell.start("--config", "cluster.toml"))
    assert post(url, {"text": "whole again"}) == "whole again"

    processes = [each.pid for each in (*home.running(), *home.running("supervisor"))]
    assert len(processes) == 4
    shell.runtime("stop").succeeds()
    assert not any(map(is_alive, processes))
    assert not any(shell.home.glob("daemons/*"))


def test_the_restart_of_a_standby_and_of_a_leader_are_each_one_event(postgres_url, shell, other_shell):
    for each in shell, other_shell:
        (each.folder / "cluster.toml").write_text(f'[store]\nurl = "{postgres_url}"\n')
        start = "start", *FREE_PORTS, "--config", "cluster.toml"
        each.runtime(*start, RUNTIME_TOKEN="shared by the two machines").succeeds()

    def count_restarts(of):
        text = f"the head at {Home(of.home).own_head_url()} died (signal 9), and has been restarted"
        return shell.runtime("events").succeeds().count(text)

    for each in other_shell, shell:
        crash(each, "head")
        wait_until(partial(count_restarts, each))
    assert count_restarts(other_shell) == count_restarts(shell) == 1


def test_a_head_that_cannot_start_again_is_explained_and_can_be_stopped(shell):
    shell.start()
    supervisor, address = pid_of(shell, "supervisor"), parse_url(Home(shell.home).head_url())

    def take_port():
        # A killed process keeps its files until its last thread has ended.
        with contextlib.suppress(OSError):
            return socket.create_server(address)

    def crash_and_take_port():
        os.kill(supervisor, signal.SIGSTOP)
        crash(shell, "head")
        taken = wait_until(take_port)
        os.kill(supervisor, signal.SIGCONT)
        return taken

    with crash_and_take_port():
        assert "cannot start again: Cannot listen on" in shell.runtime("start").fails()
    assert "already running" in shell.start()
    with crash_and_take_port():
        wait_until(lambda: "did not start" in (shell.home / "logs/head.log").read_text().splitlines()[-1])
        shell.runtime("stop", "--timeout", "0").succeeds()
    assert not is_alive(supervisor)
    assert not any(shell.home.glob("daemons/supervisor*"))


def test_a_supervisor_ends_with_its_home_and_its_daemons_outlive_it(shell):
    shell.start()
    crash(shell, "supervisor")
    again = shell.runtime("start")
    assert "already running" in again.succeeds()
    assert "nothing restarts the head or the node" in again.errors

    crash(shell, "head")
    shell.start()
    supervisor, head, node = (pid_of(shell, role) for role in ("supervisor", "head", "node"))
    shutil.rmtree(shell.home)
    for pid in head, node:
        sigkill(pid)
    wait_until(lambda: not is_alive(supervisor))
    assert not shell.home.exists()
