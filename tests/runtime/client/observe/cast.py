"""Actors that are watched."""

import ctypes
import logging
import time
from contextlib import asynccontextmanager
from pathlib import Path

import trio

import actors
import runtime

logger = logging.getLogger("app")


def task_id() -> str | None:
    return actors.current_request_id()


def divide(by: int) -> float:
    return 1 / by


class Leaf(actors.Actor):
    def __init__(self):
        self.told = None

    async def id(self) -> str | None:
        logger.info("at the leaf", extra={"items": 3, "odd": {1j: float("nan")}})
        return actors.current_request_id()

    async def note(self) -> None:
        self.told = actors.current_request_id()

    async def noted(self) -> str | None:
        return self.told

    @actors.stream
    async def ids(self):
        for _ in range(2):
            yield actors.current_request_id()

    @actors.blocking
    def thread_id(self) -> str | None:
        return actors.current_request_id()

    @actors.batched(max_size=2, max_wait=60)
    async def batch_id(self, items: list[int]) -> list[str | None]:
        return [actors.current_request_id()] * len(items)

    @actors.blocking
    def fail(self) -> None:
        divide(0)


class Front(actors.Actor):
    def __init__(self, leaf: Leaf):
        self.leaf = leaf

    @runtime.endpoint
    async def ids(self) -> list[str | None]:
        await actors.tell(self.leaf.note)
        async with self.leaf.ids() as items:
            streamed = [item async for item in items]
        hops = [await self.leaf.noted(), await self.leaf.id(), await self.leaf.thread_id(), *streamed]
        return [actors.current_request_id(), *hops]

    @runtime.endpoint
    async def task_id(self) -> str | None:
        return await runtime.current_cluster().run(task_id)

    @runtime.endpoint
    async def fail(self) -> None:
        await self.leaf.fail()


class Shop(actors.Actor):
    def __init__(self):
        import prometheus_client

        self.sold = prometheus_client.Counter("shop_sold", 'Things "sold",\nin all.', ["thing", "actor"])
        self.stock = prometheus_client.Gauge("shop_stock", "Things left.")
        self.price = prometheus_client.Histogram("shop_price", "Prices.", buckets=[1, 10])
        self.stock.set(7)

    @runtime.endpoint
    async def sell(self, thing: str) -> None:
        if not thing:
            raise runtime.HTTPError(400, "name a thing")
        self.sold.labels(thing, "theirs").inc()
        self.price.observe(5)

    async def crash(self) -> None:
        actors.exit(RuntimeError("closed"))


class Slow(actors.Actor):
    async def wait(self, flag: Path) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._wait_in_a_task, flag)

    async def _wait_in_a_task(self, flag):
        flag.touch()
        await trio.sleep_forever()

    async def ping(self) -> None: ...

    async def block_loop(self, flag: Path) -> None:
        flag.touch()
        while flag.exists():
            time.sleep(0.05)

    async def hold_gil(self, flag: Path) -> None:
        # The shell's wait is not ended by a signal, as the C library's sleep would be.
        ctypes.PyDLL(None).system(f"touch {flag}; while [ -e {flag} ]; do sleep 0.1; done".encode())


class Unready(actors.Actor):
    def __init__(self, flag: Path):
        self.flag = flag

    @asynccontextmanager
    async def lifespan(self):
        self.flag.touch()
        await trio.sleep_forever()
        yield
