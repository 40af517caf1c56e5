"""The real client and agent, over the in-memory network and on the mock clock. Only uv is left out."""

import errno
import logging
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import trio

from actors.wire import Service
from runtime import EnvSetupFailed, Settings
from runtime.base._errors import InstallerKilled
from runtime.model._env_layout import NODE_PTH, is_whole, packages_of
from runtime.model._env_spec import Packages
from runtime.node.envs._agent import EnvAgent
from runtime.node.envs._client import EnvClient
from runtime.node.envs._protocol import Built, Failed, Request

# Long enough to be told from any other write.
REQUEST = Request("key", Packages(("x" * 5000,)))


@dataclass
class Installer:
    seconds: float = 1.0
    errors: list = field(default_factory=list)
    runs: int = 0
    running: int = 0


class Agent(EnvAgent):
    def __init__(self, folder, settings, installer):
        super().__init__(folder, settings)
        self.installer = installer

    async def _install(self, request, draft, say):
        installer = self.installer
        installer.runs += 1
        installer.running += 1
        try:
            for name in "bin", "lib":
                (draft / "venv" / name).mkdir(parents=True)
            for name in "bin/python", "pyvenv.cfg":
                (draft / "venv" / name).touch()
            say("downloading")
            await trio.sleep(installer.seconds)
            if installer.errors:
                raise installer.errors.pop(0)
            return draft / "venv"
        finally:
            installer.running -= 1


class Node:
    """Also the client's `Locator`."""

    def __init__(self, network, supervisor, folder):
        self.network, self.supervisor, self.folder = network, supervisor, folder
        self.installer = Installer()
        self.service = "it is still starting"
        self.hosts, self.replaced, self.attempts = [], [], []

    async def start_client(self, **settings):
        self.settings = Settings(**settings)
        self.client = await self.supervisor.spawn(EnvClient, self.network.endpoint, self, self.settings)

    async def start_agent(self):
        self.hosts.append(host := await self.network.add_host(f"agent-{len(self.hosts)}"))
        host.endpoint.actor_host.threads = False
        host.endpoint.publish("agent", await host.spawn(Agent, self.folder, self.settings, self.installer))
        self.service = Service(host.endpoint.address, "agent")

    def kill_agent(self):
        self.network.kill(self.hosts[-1])

    async def locate(self, seconds):
        self.attempts.append(trio.current_time())
        return self.service

    async def replace(self, hung):
        self.replaced.append(hung)

    async def get(self, request=REQUEST):
        self.lines = lines = []
        async with self.client.get_or_create(request) as replies:
            while isinstance(reply := await anext(replies), list):
                lines += reply
        return reply

    def published(self):
        entries = list(self.folder.glob("[!.]*"))
        assert all(map(is_whole, entries))
        return [each.name for each in entries]

    def check_built_once(self, outcome):
        assert outcome == Built(str(self.folder / "key"))
        assert self.published() == ["key"]
        assert not list(self.folder.glob(".drafts/*"))


@pytest.fixture
def node(network, supervisor, tmp_path):
    return Node(network, supervisor, tmp_path)


@pytest.mark.parametrize(
    ("name", "is_too_late"),
    [
        ("fresh.py", False),
        ("trio", True),
        ("json.abi3.so", True),
        ("hook.pth", True),
        ("sitecustomize.py", True),
    ],
)
async def test_the_agent_says_whether_a_fork_would_miss_a_package(node, autojump_clock, name, is_too_late):
    await node.start_client()
    await node.start_agent()
    packages = packages_of(Path((await node.get()).folder))
    packages.mkdir(parents=True)
    for each in name, NODE_PTH:
        (packages / each).touch()
    assert (await node.get()).needs_own_start == is_too_late


class Breaker:
    """A network that breaks the first exchange at one step."""

    def __init__(self, network, step, on_break):
        self.network, self.step, self.on_break = network, step, on_break

    def breaks(self, *steps):
        step, self.step = (self.step, None) if self.step in steps else (None, self.step)
        return step

    async def connect(self, url):
        if self.breaks("connect"):
            self.on_break()
            raise ConnectionRefusedError("nothing is listening")
        return BreakingStream(await self.network.connect(url), self)


class BreakingStream(trio.abc.Stream):
    def __init__(self, stream, breaker):
        self.stream, self.breaker = stream, breaker

    async def send_all(self, data):
        if len(data) > 5000 and self.breaker.breaks("write"):
            await self.stream.send_all(data[:2500])
            await self.snap()
        await self.stream.send_all(data)

    async def receive_some(self, max_bytes=None):
        data = await self.stream.receive_some(max_bytes)
        if b"/key" in data and (step := self.breaker.breaks("before the reply", "within the reply")):
            await self.snap()
            return data[: data.index(b"/key")] if step == "within the reply" else b""
        return data

    async def snap(self):
        self.breaker.on_break()
        await self.stream.aclose()

    async def wait_send_all_might_not_block(self):
        await self.stream.wait_send_all_might_not_block()

    async def aclose(self):
        await self.stream.aclose()


@pytest.mark.parametrize("agent_dies", [False, True])
@pytest.mark.parametrize("step", ["connect", "write", "before the reply", "within the reply"])
async def test_a_link_that_breaks_at_any_step(autojump_clock, node, nursery, step, agent_dies, caplog):
    def on_break():
        if agent_dies:
            node.kill_agent()
            nursery.start_soon(node.start_agent)

    caplog.set_level(logging.INFO, "runtime.envs")
    await node.start_client()
    await node.start_agent()
    endpoint = node.network.endpoint
    endpoint.network = breaker = Breaker(endpoint.network, step, on_break)
    node.check_built_once(await node.get())
    assert breaker.step is None
    assert node.installer.runs == 1
    assert node.lines.count("downloading") == 1
    if agent_dies and step != "write":
        # A reply that the agent had finished outlives it, so there is no need to ask again.
        assert ("(NotFound" in caplog.text, "(Disconnected" in caplog.text) == (step == "connect", False)


async def test_a_late_agent_is_awaited_without_flooding_the_log(autojump_clock, node, caplog):
    caplog.set_level(logging.INFO, "runtime.envs")
    await node.start_client(env_retry_interval=1)
    outcomes = []

    async def wait():
        outcomes.append(await node.get())

    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(wait)
        await trio.sleep(8)
        await node.start_agent()
    assert len(outcomes) == 20
    node.check_built_once(*set(outcomes))
    assert node.installer.runs == 1
    assert caplog.text.count("asking the environment agent again") == 2
    assert caplog.text.index("process started") < caplog.text.index("ready to serve")


@pytest.mark.parametrize(
    ("settings", "interval", "limit"),
    [({}, 0.1, 10), ({"env_retry_interval": 0.5, "env_retry_timeout": 3}, 0.5, 3)],
)
async def test_the_deadline_ends_the_retries(autojump_clock, node, settings, interval, limit):
    await node.start_client(**settings)
    began = trio.current_time()
    assert "it is still starting" in (await node.get()).reason
    assert trio.current_time() - began == pytest.approx(limit)
    assert len(node.attempts) == pytest.approx(limit / interval, abs=1)
    await node.start_agent()
    node.check_built_once(await node.get())


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (EnvSetupFailed("there is no such package"), "there is no such package"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device"),
        (ValueError("a slip of our own"), "raised ValueError"),
    ],
)
async def test_a_refusal_is_neither_retried_nor_remembered(autojump_clock, node, error, reason):
    await node.start_client()
    await node.start_agent()
    node.installer.errors.append(error)
    assert reason in (await node.get()).reason
    assert (len(node.attempts), node.installer.runs, node.published()) == (1, 1, [])
    assert not list(node.folder.glob(".drafts/*"))
    node.check_built_once(await node.get())


async def test_a_long_build_is_healthy_and_never_silent(autojump_clock, node):
    await node.start_client()
    await node.start_agent()
    node.installer.seconds = 50
    node.check_built_once(await node.get())
    assert len(node.attempts) == 1
    assert sum("Still building" in line for line in node.lines) == 3


async def test_a_build_that_hangs_is_ended(autojump_clock, node):
    await node.start_client(env_build_timeout=20)
    await node.start_agent()
    node.installer.seconds = 1000
    assert "not built within 20 s" in (await node.get()).reason
    await trio.sleep(1)
    assert (node.installer.running, node.published(), node.replaced) == (0, [], [])


async def test_an_agent_that_dies_in_every_build_runs_out_the_builds_limit(autojump_clock, node, nursery):
    async def keep_killing():
        while True:
            await node.start_agent()
            await trio.sleep(4)
            node.kill_agent()

    await node.start_client(env_build_timeout=30)
    node.installer.seconds = 5
    nursery.start_soon(keep_killing)
    began = trio.current_time()
    outcome = await node.get()
    assert trio.current_time() - began == pytest.approx(30, abs=0.2)
    assert "not built within 30 s" in outcome.reason and "died" in outcome.reason
    assert node.installer.runs > 5
    assert node.published() == []


async def test_one_build_outlasts_its_first_caller_and_a_killed_installer(autojump_clock, node):
    await node.start_client()
    await node.start_agent()
    node.installer.errors.append(InstallerKilled("killed by signal 9"))
    with trio.move_on_after(0.5):
        await node.get()
    assert (node.installer.running, node.published()) == (1, [])
    node.check_built_once(await node.get())
    assert node.installer.runs == 2


async def test_a_build_that_nobody_wants_is_ended(autojump_clock, node):
    await node.start_client()
    await node.start_agent()
    node.installer.seconds = 1000
    with trio.move_on_after(1):
        await node.get()
    await trio.sleep(11)
    assert (node.installer.running, node.published()) == (0, [])


async def test_replies_that_are_lost_for_a_while_or_for_good(autojump_clock, node, nursery):
    async def partition(seconds):
        await trio.sleep(0.5)
        node.network.partition(node.hosts[0])
        await trio.sleep(seconds)
        node.network.heal()

    await node.start_client()
    await node.start_agent()
    nursery.start_soon(partition, 7)
    node.check_built_once(await node.get())
    assert len(node.attempts) > 1
    assert (node.installer.runs, node.replaced) == (1, [])

    nursery.start_soon(partition, 12)
    outcome = await node.get(Request("other", REQUEST.packages))
    assert isinstance(outcome, Failed) and "failed for 10 s" in outcome.reason
    assert node.replaced == [node.service]


async def test_the_agents_of_two_nodes_on_one_machine_share_a_build(autojump_clock, node):
    await node.start_client()
    async with trio.open_nursery() as nursery:
        for _ in range(2):
            await node.start_agent()
            nursery.start_soon(node.get)
            await trio.sleep(0.3)
    node.check_built_once(await node.get())
    assert node.installer.runs == 1


async def test_an_environment_that_was_damaged_by_hand_is_rebuilt(autojump_clock, node):
    await node.start_client()
    await node.start_agent()
    await node.get()
    (node.folder / "key/bin/python").unlink()
    node.check_built_once(await node.get())
    assert node.installer.runs == 2
