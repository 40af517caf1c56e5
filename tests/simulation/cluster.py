"""The real head, nodes and clients, each as a simulated process."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

import actors
import runtime
from actors.wire import ActorHost, Address, open_endpoint, use_actor_host
from runtime.base._settings import Settings, limits_of
from runtime.base._waiting import first_of
from runtime.client._connect import open_client
from runtime.head._tree import open_head
from runtime.head.autoscaler._autoscaler import AutoscalerSetup
from runtime.key_store._tree import open_key_store
from runtime.model._cluster_file import parse_scaling
from runtime.model._daemons import NodeSpec
from runtime.node._tree import Machine, run_node
from runtime.services._key_store import StoreProcess
from runtime.store._actors import SqliteSetup
from tests.simulation.machines import Launcher, Process, World

HEAD = "head"
_PORT = 7000
_URL = f"ws://{HEAD}:{_PORT}"
_TOKEN = "simulated"


def settings_for(beat: float) -> Settings:
    """The limits in about their usual order, and each only a few heartbeats long."""
    return Settings(
        heartbeat_interval=beat,
        silence_timeout=2 * beat,
        handshake_timeout=2 * beat,
        node_timeout=3 * beat,
        unreachable_timeout=4 * beat,
        lease_timeout=5 * beat,
        restart_timeout=6 * beat,
        head_timeout=6 * beat,
        stall_timeout=6 * beat,
        start_timeout=12 * beat,
        store_timeout=4 * beat,
        key_idle_timeout=2 * beat,
        max_resident_keys=3,
        scaling_events=False,
    )


class SimulatedStoreLauncher:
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
        async def main(process):
            async with open_key_store(
                self._setup, self._settings, _TOKEN, network=process.network
            ) as address:
                self._found = StoreProcess(address, process.pid)
                self._settled.set()
                await trio.sleep_forever()

        if self.process is None or not self.process.alive:
            self._found, self._settled = None, trio.Event()
            self.process = self._world.start(f"{HEAD}-store{next(self._world.numbers)}", main)
        await first_of(self._settled.wait, self.process.wait)
        if (found := self.find()) is None:
            raise runtime.ConfigError("its process ended.")
        return found

    async def wait_ended(self, process: StoreProcess) -> None:
        await self.process.wait()


class SimulatedCluster:
    def __init__(self, world: World, settings: Settings, folder: Path) -> None:
        self.world = world
        self.settings = settings
        self.nodes: dict[str, Process] = {}
        """Each machine's latest agent."""
        self.stop_requests: dict[str, trio.Event] = {}
        self._folder = folder
        self._resources: dict[str, dict[str, float]] = {}
        self.keys = SimulatedStoreLauncher(world, settings, folder / "keys.db")
        self.start_head()

    def start_head(self) -> None:
        async def main(process):
            with use_actor_host(ActorHost(limits=limits_of(self.settings))):
                scaling = AutoscalerSetup(*parse_scaling({}), self._folder / "nodes.json", trio.Event())
                async with (
                    open_endpoint(_TOKEN, port=_PORT, network=process.network) as endpoint,
                    open_head(endpoint, self.settings, self._folder / "store.db", scaling, self.keys),
                ):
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

        async def main(process):
            hardware = Machine(Launcher(self.world, process), f"http://{machine}", network=process.network)
            while not stop.is_set():
                # As a service manager would, start it again if it finds no head.
                with suppress(runtime.NoCluster):
                    await run_node(spec, hardware, stop, lambda: None)
                await trio.sleep(self.settings.heartbeat_interval)

        self.nodes[machine] = self.world.start(f"{machine}-agent{next(self.world.numbers)}", main)

    @asynccontextmanager
    async def connect(self, process: Process) -> AsyncIterator[runtime.Cluster]:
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
