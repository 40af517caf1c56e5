"""The provider that runs nodes as processes on the head's machine."""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

import actors
from runtime.autoscaler.providers import Instance, Invitation, NodeType, Provider
from runtime.base._addresses import host_facing
from runtime.base._daemon_records import DaemonRecord
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.base._tls import tls_from_environment
from runtime.launch._starter import StartedDaemon, open_daemon, show_exit
from runtime.model._daemons import DRAIN_SECONDS, NodeSpec
from runtime.model._providers import labels_of

_POLL_SECONDS = 0.02


class LocalProvider(Provider):
    """Nodes are recorded in the head's home, where the next head and `runtime stop` find them."""

    @asynccontextmanager
    async def open(self, invitation: Invitation) -> AsyncIterator[None]:
        self.invitation = invitation
        self._home = Home.default()
        self._launched: dict[str, Instance] = {}
        self._booting: dict[str, trio.CancelScope] = {}
        async with actors.open_background() as self._nursery:
            yield

    async def launch(self, node_type: NodeType, key: str) -> None:
        if key not in self._launched and key not in self._running():
            self._launched[key] = Instance(key, node_type.name)
            self._booting[key] = trio.CancelScope()
            self._nursery.start_soon(self._run, node_type, key)
        await trio.lowlevel.checkpoint()

    async def terminate(self, key: str) -> None:
        while key in self._booting:
            self._booting[key].cancel()
            await trio.sleep(_POLL_SECONDS)
        if (daemon := self._running().get(key)) is not None:
            daemon.signal(signal.SIGTERM)
            try:
                with trio.move_on_after(DRAIN_SECONDS):
                    while daemon.is_running():  # noqa: ASYNC110 (an adopted node is not our child)
                        await trio.sleep(_POLL_SECONDS)
            finally:
                daemon.signal(signal.SIGKILL)
        self._launched.pop(key, None)

    async def instances(self) -> list[Instance]:
        await trio.lowlevel.checkpoint()
        adopted = {key: Instance(key, each.details["node_type"]) for key, each in self._running().items()}
        return list((adopted | self._launched).values())

    def _running(self) -> dict[str, DaemonRecord]:
        return {key: each for each in self._home.running() if (key := each.details.get("instance"))}

    async def _run(self, node_type: NodeType, key: str) -> None:
        try:
            with self._booting[key]:
                node = await self._boot(node_type, key)
            if self._booting.pop(key).cancelled_caught:
                return
            failure = f"its process ended ({show_exit(await node.process.wait())})"
        except (ConfigError, OSError, trio.TooSlowError) as error:
            self._booting.pop(key, None)
            failure = str(error)
        if key in self._launched:
            self._launched[key] = Instance(key, node_type.name, failure)

    async def _boot(self, node_type: NodeType, key: str) -> StartedDaemon:
        spec = NodeSpec(
            home=str(self._home.path),
            host=await host_facing(self.invitation.head_url),
            ports=(0,),
            head_url=self.invitation.head_url,
            token=self.invitation.token,
            resources=dict(node_type.resources),
            labels=labels_of(node_type, key),
        )
        async with open_daemon("node", self._home, tls_from_environment()) as node:
            await node.configure(spec)
            node.detached = True
        return node
