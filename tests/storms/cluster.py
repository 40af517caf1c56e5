"""A cluster that is started as users start one, with a state folder for each host."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import psutil
import trio

from runtime.base._home import Home
from tests.clusters import wait_gone
from tests.e2e.shell import CHECKOUT, RUNTIME
from tests.simulation.workload import seats_on_each_of

NODE_TIMEOUT = 4
# A node that a busy machine makes miss these is only one more fault. No client is cut off for its lease.
_CONFIG = f"""
[settings]
restart_daemons = false
heartbeat_interval = 0.5
silence_timeout = 1.5
node_timeout = {NODE_TIMEOUT}
unreachable_timeout = 5
lease_timeout = 600
scaling_events = false
"""
_CRASH = re.compile(
    r"^.* ERROR \w+ \d+: (?:\S+ crashed|\S+ failed while ending|cannot go on).*", re.MULTILINE
)

_NOT_WORKERS = ("fork-server", "spare-worker", "Ingress")


class RealCluster:
    """Every host has a node. The first has the head, and with a `database` the second has a standby."""

    def __init__(self, hosts, folder, database, config):
        self.hosts = hosts
        self.database = database
        self.head_hosts = hosts[: 2 if database else 1]
        self.folder = folder
        self.journal = str(folder / "history.jsonl")
        self.homes = {host: Home(folder / host.name) for host in hosts}
        self.clients = {}
        self.witness = None
        self._ports = {host: _find_port_that_stays_free() for host in hosts}
        self._http_ports = {host: _find_port_that_stays_free() for host in hosts}
        self._head_home = self.homes[hosts[0]]
        (folder / "cluster.toml").write_text(
            config + (f'[store]\nurl = "{database.url}"\n' if database else "")
        )
        (folder / "history.jsonl").touch()

    async def start(self, host):
        """Whatever is missing there."""
        options = ["--http-port", self._http_ports[host]]
        if host in self.head_hosts:
            options += ["--host", host.address, "--port", self._ports[host], "--dashboard-port", 0]
            options += ["--config", self.folder / "cluster.toml"]
        else:
            options += ["--address", self._head_home.head_url()]
        seats = json.dumps({"seat": seats_on_each_of(len(self.hosts))})
        await self.run(host, RUNTIME, "start", "--cpus", 4 / len(self.hosts), "--resources", seats, *options)

    async def run(self, host, *command, cwd=CHECKOUT):
        options = {"capture_stdout": True, "capture_stderr": True, "check": False}
        done = await trio.run_process(host.command(*command), cwd=cwd, env=self._variables(host), **options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    async def add_client(self, host, name, *arguments):
        """It plays until its stdin is closed."""
        command = host.command(sys.executable, "-m", "tests.storms.client", self.journal, name, *arguments)
        with (self.folder / f"{name}.log").open("wb") as log:
            self.clients[name] = await trio.lowlevel.open_process(
                command,
                cwd=CHECKOUT,
                env=self._variables(host),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )

    async def add_witness(self, host):
        command = host.command(sys.executable, "-m", "tests.storms.witness")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.witness = await trio.lowlevel.open_process(
            command, cwd=CHECKOUT, env=self._variables(host), **pipes
        )
        return await self.ask_witness()

    async def ask_witness(self):
        """Waits until the cluster has taken new work."""
        await self.witness.stdin.send_all(b"\n")
        with trio.fail_after(90):
            return json.loads(await self.witness.stdout.receive_some())

    async def dismiss_witness(self):
        await self.witness.stdin.aclose()
        with trio.fail_after(90):
            assert await self.witness.wait() == 0

    async def leader(self):
        if len(self.head_hosts) == 1:
            return self.hosts[0]
        return self.host_at((await self.ask_witness())["leader"])

    def host_at(self, url):
        [host] = [each for each in self.head_hosts if self.homes[each].head_url() == url]
        return host

    def daemon(self, host, role):
        [pid] = [each.pid for each in self.homes[host].running() if each.role == role]
        return psutil.Process(pid)

    def count_in_head_log(self, text):
        return sum((self.homes[host].logs / "head.log").read_text().count(text) for host in self.head_hosts)

    def crashes(self):
        logs = [
            home.logs / f"{role}.log" for home in self.homes.values() for role in ("head", "node", "store")
        ]
        return [line for log in logs if log.exists() for line in _CRASH.findall(log.read_text())]

    async def kill_all(self):
        daemons = [daemon for home in self.homes.values() for daemon in home.running()]
        doomed = [each.pid for daemon in daemons for each in family_of(daemon.pid)]
        for daemon in daemons:
            daemon.signal(signal.SIGKILL)
        for client in filter(None, [*self.clients.values(), self.witness]):
            client.kill()
            await client.wait()
            for pipe in filter(None, (client.stdin, client.stdout)):
                await pipe.aclose()
        await wait_gone(*doomed)

    def _variables(self, host):
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RUNTIME_")}
        variables["RUNTIME_HOME"] = str(self.homes[host].path)
        if host != self.hosts[0]:
            variables["RUNTIME_TOKEN"] = self._head_home.read_token()
        if host not in self.head_hosts:
            variables["RUNTIME_ADDRESS"] = self._head_home.head_url()
        return variables


@asynccontextmanager
async def open_real_cluster(hosts, folder, database=None, config=_CONFIG):
    cluster = RealCluster(hosts, folder, database, config)
    try:
        await cluster.start(hosts[0])
        async with trio.open_nursery() as nursery:
            for host in hosts[1:]:
                nursery.start_soon(cluster.start, host)
        yield cluster
    finally:
        with trio.fail_after(60, shield=True):
            await cluster.kill_all()


def _find_port_that_stays_free():
    """One that the kernel hands out could go to another process while the head is down."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def family_of(pid):
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def workers_of(agent, names=None):
    """The children of its fork server, but for its ingress. Or only those of some classes."""
    workers = []
    for process in family_of(agent)[1:]:
        with suppress(psutil.NoSuchProcess):
            is_wanted = process.name() in names if names else process.name() not in _NOT_WORKERS
            if is_wanted and process.status() != psutil.STATUS_ZOMBIE:
                workers.append(process)
    return workers
