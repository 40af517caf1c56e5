"""The fork server's entry point. Importing it rehearses a worker's start, before any worker is forked.

Filling the caches of converters and of Python itself would otherwise take a third of each start.
"""

import encodings.idna  # noqa: F401  # for binding and dialling
import importlib
import secrets
from collections.abc import Iterator

import trio

import actors
import runtime.client._api  # noqa: F401
from actors import wire
from runtime.base._settings import Settings
from runtime.client.session._session import open_session
from runtime.model._bundle import CodePath
from runtime.model._creator import Creator, Preferences, WarningFilter
from runtime.model._needs import Grant
from runtime.model._snapshot import Snapshot
from runtime.model._specs import ActorSpec, Assignment, Exit, Program, ReplicaRole
from runtime.services._agent import AgentService
from runtime.services._worker import BOOT, NodeConfig, WorkerBoot
from runtime.worker._main import Worker
from runtime.worker._main import main as main
from runtime.worker.serving._replica import Replica
from runtime.worker.tasks._runner import TaskRunner

_LONGEST_SECONDS = 5.0


def warm_up() -> Iterator[None]:
    """A spare worker does this again, since that makes its own copies of the pages that a start touches."""
    address = wire.Address("", witness=wire.Address(""))
    creator = Creator((b"",), preferences=Preferences(warning_filters=(WarningFilter("", "", "", "", 0),)))
    program = Program("", CodePath("", "", None), None, 0.0, snapshot=Snapshot(), creator=creator)
    spec = ActorSpec("", "", program, replica=ReplicaRole("", "", 1, 1))
    config = NodeConfig("", "", address, address, "", Settings())
    BOOT.decode(BOOT.encode(WorkerBoot(config, Assignment(spec, 1, grant=Grant("")), None)))
    for value in wire.Location(address, 1, 0, None, 1), Exit(actors.Stopped()):
        codec = wire.ValueCodec(type(value))
        codec.decode(codec.encode(value))
    importlib.invalidate_caches()
    yield

    for name in "report_started", "report_ended":
        wire.interface_of(AgentService).message(name)
    for cls in wire.Registry, Worker, Replica, TaskRunner:
        interface = wire.interface_of(cls)
        for name in interface.handlers:
            interface.method(name)
    trio.run(_report_to_a_fake_agent)
    wire.meters.counts.clear()  # Otherwise every worker would report the fake agent's calls and its end.
    wire.meters.timings.clear()
    yield


class _FakeAgent(actors.Actor):
    async def report_started(self, id: str, location: wire.Location) -> None:
        pass


class _SocketPairs(trio.abc.Listener[trio.abc.Stream]):
    """A network that no other process can reach, and that starts no thread, which a fork would lose."""

    def __init__(self) -> None:
        self._send, self._receive = trio.open_memory_channel[trio.abc.Stream](1)

    async def listen(self, host: str, port: int) -> tuple[trio.abc.Listener[trio.abc.Stream], str]:
        return (self if port else _SocketPairs()), f"ws://{host}:{port}"

    async def connect(self, url: str) -> trio.abc.Stream:
        near, far = map(trio.SocketStream, trio.socket.socketpair())
        self._send.send_nowait(far)
        return near

    async def accept(self) -> trio.abc.Stream:
        return await self._receive.receive()

    async def aclose(self) -> None:
        await self._receive.aclose()


async def _report_to_a_fake_agent() -> None:
    """Make one real call over a link. This takes a tenth off the time to start an actor."""
    network, token = _SocketPairs(), secrets.token_hex()
    with trio.move_on_after(_LONGEST_SECONDS):
        async with (
            wire.open_endpoint(token, network=network, port=1) as node,
            actors.open_supervisor() as agents,
        ):
            node.publish(AgentService.published_as, await agents.spawn(_FakeAgent))
            with wire.use_actor_host(wire.ActorHost()):
                async with (
                    wire.open_endpoint(token, network=network) as worker,
                    open_session(worker, node.address, Settings(), None, None),
                ):
                    agent = AgentService.at(worker, node.address)
                    await agent.report_started("", wire.Location(worker.address, 1, 0, None, 1))


for _ in warm_up():
    pass
