"""Simulated machines and their processes, on the in-memory network."""

import itertools
import math
import random
import signal
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar, copy_context

import trio

from actors.testing.wire import Fabric, HostNetwork, PauseSwitch
from actors.wire import PrivateMemory
from runtime.client.code._unshipped import CodeTable
from runtime.services._worker import BOOT, WorkerBoot
from runtime.worker._main import serve_worker

current_process: ContextVar["Process | None"] = ContextVar("current_process", default=None)

Main = Callable[["Process"], Awaitable[object]]


class Links(Fabric):
    """Faults are between machines. A process's host name is its machine's, a hyphen, and more."""

    def __init__(self) -> None:
        super().__init__()
        self.severed = Counter[frozenset[str]]()
        """How many faults keep each pair of machines apart."""

    def delay_between(self, one: str, other: str) -> float:
        pair = frozenset((one.partition("-")[0], other.partition("-")[0]))
        if len(pair) == 1:
            return 0.0
        return math.inf if self.severed.get(pair) else self.delays.get(pair, self.default_delay)

    def sever(self, side: Iterable[str], other_side: Sequence[str]) -> list[frozenset[str]]:
        """Discard all that passes between two groups of machines. Return the pairs to `heal`."""
        pairs = [frozenset((one, other)) for one in side for other in other_side if one != other]
        self.severed.update(pairs)
        return pairs

    def heal(self, pairs: list[frozenset[str]]) -> None:
        self.severed.subtract(pairs)
        self.healed.notify()


class _Network(HostNetwork):
    def __init__(self, world: "World", host: str) -> None:
        super().__init__(world.links, host)
        self.code_table = world.code_table


class Process:
    """Also what a node agent expects from its launcher. A killed one never takes another step."""

    out_of_memory = False

    def __init__(self, world: "World", name: str, memory_size: int = 0) -> None:
        self.name = name
        self.machine = name.partition("-")[0]
        self.pid = next(world.numbers)
        self.network = _Network(world, name)
        self.memory = memoryview(PrivateMemory(memory_size))
        self.worker: str | None = None
        self.children: list[Process] = []
        self.on_exit: list[Callable[[], object]] = []
        self.code: int | None = None
        self.switch = PauseSwitch()
        self.scope = trio.CancelScope()
        self._exited = trio.Event()
        self.stdout = self.stderr = _Silence(self._exited)
        self._world = world
        self._pauses = 0

    @property
    def alive(self) -> bool:
        return self.code is None

    async def wait(self) -> int | None:
        await self._exited.wait()
        return self.code

    def exit(self, code: int) -> None:
        if self.alive:
            self.code = code
            self.pause()
            self._world.links.kill(self.name)
            self._world.on_change()
            self._exited.set()
            for callback in self.on_exit:
                callback()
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

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await self._ended.wait()
        return b""

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


class World:
    """`on_change` is called whenever a process starts or ends."""

    def __init__(
        self,
        nursery: trio.Nursery,
        random: random.Random,
        on_crash: Callable[[Process, Exception], None],
        on_change: Callable[[], None],
    ) -> None:
        self.random = random
        self.links = Links()
        self.code_table = CodeTable()
        self.numbers = itertools.count(1)
        self.processes: list[Process] = []
        self.on_change = on_change
        self._nursery = nursery
        self._on_crash = on_crash
        self._context = copy_context()

    def living(self, machine: str | None = None) -> list[Process]:
        return [each for each in self.processes if each.alive and machine in (None, each.machine)]

    def workers(self) -> list[Process]:
        return [each for each in self.living() if each.worker]

    def start(self, name: str, main: Main, memory_size: int = 0) -> Process:
        """Run `main(process)`. A name can be used again once its process is dead."""

        def spawn() -> None:
            with process.switch.governing():
                self._nursery.start_soon(self._run, process, main, name=name)

        self.links.dead.discard(name)
        self.processes.append(process := Process(self, name, memory_size))
        self.on_change()
        # A process inherits no context from whoever starts it.
        self._context.copy().run(spawn)
        return process

    def end(self) -> None:
        """Let every task unwind, the dead ones' included. Nothing that they do now counts."""
        self._on_crash = lambda process, error: None
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.switch.resume()
        self._nursery.cancel_scope.cancel()

    async def _run(self, process: Process, main: Main) -> None:
        current_process.set(process)
        try:
            with process.scope:
                await main(process)
        except Exception as error:
            self._on_crash(process, error)
            process.exit(1)
        else:
            process.exit(0)


class Launcher:
    """Starts a node's workers, which takes about as long as a few messages do."""

    def __init__(self, world: World, agent: Process) -> None:
        self._world = world
        self._agent = agent

    def expect_another(self, memory_size: int) -> None:
        pass

    async def launch(self, argument: bytes, *, memory_size: int, fds: Sequence[int] = ()) -> Process:
        world, boot = self._world, BOOT.decode(argument)
        takes_time = bool(world.links.default_delay)

        async def main(process: Process) -> None:
            await trio.sleep(takes_time * world.random.uniform(0, 0.05))
            await self.serve(boot, list(fds), process)

        await trio.sleep(takes_time * world.random.uniform(0, 0.01))
        process = world.start(f"{self._agent.machine}-worker{next(world.numbers)}", main, memory_size)
        process.worker = boot.assignment.worker
        self._agent.children.append(process)
        return process

    async def serve(self, boot: WorkerBoot, fds: list[int], process: Process) -> None:
        await serve_worker(boot, process.memory, fds, process.network)
