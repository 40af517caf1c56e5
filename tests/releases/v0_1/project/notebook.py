"""The cells of a notebook. make.py runs this text with `python -c`, so its classes are stored as pickles.

A pickle names the module that defines each thing that it uses, so this uses every public name.
"""

import importlib
import inspect
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import numpy as np
from records import RECORDS
from shop import Counter

import actors
import runtime
from actors import current_incarnation, open_background, open_supervisor, use_request_id
from actors.sync import info, kill, stop, tell, wait_dead
from runtime import Autoscale, HTTPError, current_cluster, current_request
from runtime.sync import connect, open_cluster

MODULES = "actors actors.sync actors.testing runtime runtime.sync runtime.autoscaler.providers"
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES.split())
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}
# These are wrappers that are pickled with their code, so a copy is loaded. `use_sync_functions` runs them.
for copied in "info", "kill", "stop", "tell", "wait_dead":
    del PUBLIC[f"actors.sync.{copied}"]
for copied in "connect", "open_cluster":
    del PUBLIC[f"runtime.sync.{copied}"]
SCALE = Autoscale(1, 3, 2.0)


class SoldOut(HTTPError):
    pass


class TooBusy(actors.Overloaded):
    pass


@dataclass
class Point:
    x: int
    y: int


class Helper(actors.Actor):
    async def square(self, number: int) -> int:
        return number * number


class Notebook(actors.Actor, concurrency=3, mailbox=64, grace=2):
    def __init__(self, greeting: str, counter: Counter, weights: np.ndarray, anything):
        self.greeting, self.counter, self.weights, self.anything = greeting, counter, weights, anything

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with open_supervisor() as supervisor, open_background():
            self.helper = await supervisor.spawn(Helper)
            yield

    @runtime.endpoint
    @actors.idempotent
    async def greet(self, name: str) -> str:
        if name == "nobody":
            raise SoldOut(410, "sold out")
        return f"{self.greeting} {name} by {'handle' if current_request() is None else 'HTTP'}"

    @runtime.endpoint
    async def move(self, point: Point) -> Point:
        return Point(point.x + self.anything.x, point.y + self.anything.y)

    @actors.shielded
    async def square(self, number: int) -> int:
        with use_request_id("notebook"):
            return await self.helper.square(number)

    @actors.batched(max_size=4, max_wait=0.001)
    async def weigh(self, numbers: list[int]) -> list[int]:
        return [each * int(self.weights.sum()) for each in numbers]

    @actors.stream
    async def count(self, end: int) -> AsyncIterator[int]:
        for each in range(end):
            yield each

    @actors.blocking
    def shout(self, text: str) -> str:
        return text.upper()

    async def call_itself(self) -> list:
        async with self.count(2) as numbers:
            return [await self.weigh(1), await self.shout("a"), [each async for each in numbers]]

    async def refuse(self) -> None:
        raise TooBusy("come back later")

    async def read_counter(self) -> int:
        return await self.counter.add(0)

    async def globals(self) -> list:
        return [SCALE, RECORDS, current_incarnation()]

    async def changed_names(self) -> list[str]:
        """The public names whose unpickled values are not the ones that an import gives now."""
        changed = []
        for path, value in PUBLIC.items():
            module, _, name = path.rpartition(".")
            if getattr(importlib.import_module(module), name) != value:
                changed.append(path)
        return changed

    async def count_nodes(self) -> int:
        # cloudpickle stores each submodule of a package whose name the function also uses as an attribute.
        # Here those are runtime.head, runtime.node, runtime.code, runtime._status and actors._errors.
        self._status, self._errors = await current_cluster().status(), []
        assert isinstance(self._status.head, runtime.HeadStatus)
        assert actors.NodeLost("lost").node == "lost"
        assert actors.ProcessExited(3).code == 3
        return len(self._status.nodes)

    @actors.blocking
    def use_sync_functions(self, address: str, token: str) -> list:
        assert callable(open_cluster)
        with connect(address, token=token) as cluster:
            counter = cluster.spawn(Counter, 1, restart="permanent")
            tell(counter.add, 2)
            results = [counter.add(0), info(counter).incarnation, kill(counter), counter.add(0)]
            stop(counter)
            return [*results, wait_dead(counter)]


class OnAsyncio(actors.Actor, loop="asyncio"):
    async def loop_name(self) -> str:
        return type(sys.modules["asyncio"].get_running_loop()).__name__

    @actors.stream
    async def count(self, end: int) -> AsyncIterator[int]:
        for each in range(end):
            yield each


with connect() as cluster:
    arguments = "hello", cluster.lookup(Counter, "counter"), np.array([1, 2]), Point(10, 20)
    # Once a method has been called, the class carries that method's codec into later pickles.
    cluster.spawn(Notebook, *arguments, name="notebook", detached=True, restart="permanent").shout("a")
    cluster.deploy(Notebook, *arguments, name="cells", route="/cells")
    cluster.spawn(OnAsyncio, name="on-asyncio", detached=True, restart="permanent")
