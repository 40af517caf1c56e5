"""The real head, nodes and clients, each as a simulated process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, cast

import trio

import actors
from actors.wire import ActorHost, Address, ChangeNotifier, open_endpoint, tick, use_actor_host
from runtime.base._errors import NoCluster
from runtime.base._settings import ConfigError, Settings, limits_of
from runtime.base._waiting import first_of
from runtime.client._cluster import Cluster
from runtime.client._connect import open_client
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.head.storage._connection import StoreSetup
from runtime.key_store._tree import open_key_store
from runtime.model._cluster_file import parse_scaling
from runtime.model._daemons import NodeSpec
from runtime.node._tree import Machine, run_node
from runtime.services._key_store import StoreProcess
from runtime.store._actors import SqliteSetup
from runtime.store._secrets import Keyring, key_from
from runtime.testing._machines import Launcher, Process, World

HEAD = "head"
_PORT = 7000
_URL = f"ws://{HEAD}:{_PORT}"
_TOKEN = "simulated"


class _StoreLauncher:
    """Runs the key store on the head's machine, with a clock that follows Trio's."""

    def __init__(self, world: World, settings: Settings, path: Path) -> None:
        self.process: Process | None = None
        self._world = world
        self._settings = settings
        self._setup = SqliteSetup(path, trio.current_time, syncs=False)
        self._found: StoreProcess | None = None
        self._settled = trio.Event()

    def find(self) -> StoreProcess | None:
        return self._found if self.process is not None and self.process.alive else None

    async def launch(self) -> StoreProcess:
        async def main(process: Process) -> None:
            async with open_key_store(
                self._setup, self._settings, _TOKEN, network=process.network, threads=False
            ) as address:
                self._found = StoreProcess(address, process.pid)
                self._settled.set()
                await trio.sleep_forever()

        if self.process is None or not self.process.alive:
            self._found, self._settled = None, trio.Event()
            self.process = self._world.start(f"{HEAD}-store{next(self._world.numbers)}", main)
        await first_of(self._settled.wait, self.process.wait)
        if (found := self.find()) is None:
            raise ConfigError("its process ended.")
        return found

    async def wait_ended(self, process: StoreProcess) -> None:
        if self.process is not None:
            await self.process.wait()


class Daemons:
    """Starts with a head and no nodes."""

    def __init__(self, world: World, settings: Settings, folder: Path) -> None:
        self.world = world
        self.settings = settings
        self.nodes: dict[str, Process] = {}
        """Each machine's latest agent."""
        self.stop_requests: dict[str, trio.Event] = {}
        self._folder = folder
        self._resources: dict[str, dict[str, float]] = {}
        self.keys = _StoreLauncher(world, settings, folder / "keys.db")
        self.joins = 0
        self.changes = ChangeNotifier()
        self.head_started = trio.Event()
        self.start_head()

    def start_head(self) -> None:
        async def main(process: Process) -> None:
            # Its only blocking methods are those of its store, which are quicker without a thread.
            with use_actor_host(ActorHost(limits=limits_of(self.settings), threads=False)):
                scaling = AutoscalerSetup(*parse_scaling({}), trio.Event())
                store = StoreSetup(self._folder / "store.db", Keyring(key_from(_TOKEN)), syncs=False)
                async with (
                    open_endpoint(_TOKEN, port=_PORT, network=process.network) as endpoint,
                    open_head(endpoint, self.settings, store, self._folder / "logs", scaling, self.keys),
                ):
                    self.head_started.set()
                    await trio.sleep_forever()

        self.head = self.world.start(HEAD, main)

    def add_node(self, machine: str, cpus: float, **others: float) -> None:
        self._resources[machine] = {"CPU": cpus, **others}
        self.start_node(machine)

    def start_node(self, machine: str) -> None:
        spec = NodeSpec(
            home=str(self._folder / machine),
            tethered=False,
            temporary_home=False,
            host=machine,
            ports=(),
            head_url=_URL,
            token=_TOKEN,
            resources=self._resources[machine],
            beside_head=machine == next(iter(self._resources)),
        )
        self.stop_requests[machine] = stop = trio.Event()

        async def main(process: Process) -> None:
            hardware = self.hardware_of(process)
            while not stop.is_set():
                # As a service manager would, start it again if it finds no head.
                with suppress(NoCluster):
                    await run_node(spec, hardware, stop, self._note_join)
                    return
                await tick(self.settings.heartbeat_interval)

        self.nodes[machine] = self.world.start(f"{machine}-agent{next(self.world.numbers)}", main)

    def hardware_of(self, agent: Process) -> Machine:
        launcher = cast(Any, Launcher(self.world, agent))
        return Machine(launcher, f"http://{agent.machine}.invalid", network=agent.network)

    async def stop(self) -> None:
        """Drain the nodes as `runtime stop` does, so that every actor's teardown runs."""
        for request in self.stop_requests.values():
            request.set()
        with trio.move_on_after(self.settings.head_timeout):
            for agent in self.nodes.values():
                await agent.wait()

    def _note_join(self) -> None:
        self.joins += 1
        self.changes.notify()

    @asynccontextmanager
    async def connect(self, process: Process) -> AsyncIterator[Cluster]:
        """As `runtime.connect`, but it tries until the head answers."""
        connected = False
        with use_actor_host(ActorHost(limits=limits_of(self.settings))):
            while not connected:
                try:
                    async with open_client(Address(_URL), _TOKEN, process.name, process.network) as cluster:
                        connected = True
                        yield cluster
                except (actors.ActorUnreachable, actors.ActorDied):
                    if connected:
                        raise
                    await trio.sleep(self.settings.heartbeat_interval)
