"""Simulated machines and their processes, on the in-memory network."""

import itertools
import math
import random
import signal
import traceback
from collections import Counter
from contextvars import ContextVar

import trio

from actors.testing._fabric import Fabric, HostNetwork
from actors.testing._pausing import PauseSwitch
from runtime.services._worker import BOOT
from runtime.worker._main import serve_worker
from tests.simulation.history import MEMORY, Crash, record

current_process: ContextVar["Process | None"] = ContextVar("current_process", default=None)


class Links(Fabric):
    """Faults are between machines. A process's host name is its machine's, a hyphen, and more."""

    def __init__(self, latency: float) -> None:
        super().__init__()
        self.default_delay = latency
        self.severed = Counter()
        """How many faults keep each pair of machines apart."""

    def delay_between(self, one, other):
        pair = frozenset((one.partition("-")[0], other.partition("-")[0]))
        if len(pair) == 1:
            return 0.0
        return math.inf if self.severed.get(pair) else self.delays.get(pair, self.default_delay)


class Process:
    """Also what a node agent expects from its launcher. A killed one never takes another step."""

    out_of_memory = False

    def __init__(self, world: "World", name: str, memory_size: int = 0) -> None:
        self.name = name
        self.machine = name.partition("-")[0]
        self.pid = next(world.numbers)
        self.network = HostNetwork(world.links, name)
        self.memory = memoryview(bytearray(memory_size))
        self.worker: str | None = None
        self.children: list[Process] = []
        self.code: int | None = None
        self.switch = PauseSwitch()
        self.scope = trio.CancelScope()
        self._exited = trio.Event()
        self.stdout = self.stderr = _Silence(self._exited)
        self._links = world.links
        self._pauses = 0

    @property
    def alive(self) -> bool:
        return self.code is None

    async def wait(self) -> int:
        await self._exited.wait()
        return self.code

    def exit(self, code: int) -> None:
        if self.alive:
            self.code = code
            self.pause()
            self._links.kill(self.name)
            self._exited.set()
            for child in self.children:
                child.kill()

    def kill(self) -> None:
        self.exit(-signal.SIGKILL)

    def pause(self) -> None:
        self._pauses += 1
        self.switch.pause()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self.switch.resume()

    def dump_stack(self) -> None:
        """Nobody reads a simulated process's output."""

    async def aclose(self) -> None:
        self.kill()


class _Silence(trio.abc.ReceiveStream):
    def __init__(self, ended: trio.Event) -> None:
        self._ended = ended

    async def receive_some(self, max_bytes=None):
        await self._ended.wait()
        return b""

    async def aclose(self):
        await trio.lowlevel.checkpoint()


class World:
    def __init__(self, nursery: trio.Nursery, random: random.Random, latency: float) -> None:
        self.random = random
        self.links = Links(latency)
        self.numbers = itertools.count(1)
        self.processes: list[Process] = []
        self._nursery = nursery

    def living(self, machine: str | None = None) -> list[Process]:
        return [each for each in self.processes if each.alive and machine in (None, each.machine)]

    def workers(self) -> list[Process]:
        return [each for each in self.living() if each.worker]

    def start(self, name: str, main, memory_size: int = 0) -> Process:
        """Run `main(process)`. A name can be used again once its process is dead."""
        self.links.dead.discard(name)
        self.processes.append(process := Process(self, name, memory_size))
        with process.switch.governing():
            self._nursery.start_soon(self._run, process, main, name=name)
        return process

    def end(self) -> None:
        """Let every task unwind, the dead ones' included. Nothing that they do now counts."""
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.switch.resume()
        self._nursery.cancel_scope.cancel()

    async def _run(self, process: Process, main) -> None:
        current_process.set(process)
        try:
            with process.scope:
                await main(process)
        except Exception as error:
            record(MEMORY, Crash(f"{process.name} exited: {''.join(traceback.format_exception(error))}"))
            process.exit(1)
        else:
            process.exit(0)


class Launcher:
    def __init__(self, world: World, agent: Process) -> None:
        self._world = world
        self._agent = agent

    async def launch(self, argument, *, memory_size, fds=()):
        world, boot = self._world, BOOT.decode(argument)

        async def main(process):
            await trio.sleep(world.random.uniform(0, 0.05))
            await serve_worker(boot, process.memory, [], process.network)

        await trio.sleep(world.random.uniform(0, 0.01))
        process = world.start(f"{self._agent.machine}-worker{next(world.numbers)}", main, memory_size)
        process.worker = boot.assignment.worker
        self._agent.children.append(process)
        return process
