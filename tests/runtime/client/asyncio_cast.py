"""Actors that need asyncio, for workers to import."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import actors
import runtime
from tests.runtime.cast import Counter


class Front(actors.Actor, loop="asyncio", concurrency=8):
    def __init__(self, checked: Path) -> None:
        self.checked = checked

    @asynccontextmanager
    async def lifespan(self):
        self.cluster = runtime.current_cluster()
        self.counter = await self.cluster.spawn(Counter, 100)
        yield

    async def check_health(self) -> None:
        await asyncio.sleep(0.001)
        self.checked.touch()

    @runtime.endpoint
    async def add(self, by: int) -> tuple[int, str | None]:
        await asyncio.sleep(0.001)
        request = runtime.current_request()
        return await self.counter.add(by), request and request.id

    @runtime.endpoint
    @actors.stream
    async def negated(self, end: int) -> AsyncIterator[int]:
        async def numbers():
            for number in range(end):
                await asyncio.sleep(0.001)
                yield number

        async with self.cluster.map(abs, numbers()) as results:
            async for result in results:
                yield -result

    async def pids(self) -> tuple[int, int]:
        return os.getpid(), await self.counter.pid()

    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            await asyncio.sleep(0.001)
            if scope["type"] == "lifespan":
                scope["state"]["loop"] = asyncio.get_running_loop()
                while True:
                    await send({"type": (await receive())["type"] + ".complete"})
            assert scope["state"]["loop"] is asyncio.get_running_loop()
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": (await receive())["body"], "more_body": True})
            await send({"type": "http.response.body", "body": b" %d" % await self.counter.add(0)})

        return app


def add_and_return(counter: Counter) -> list[Counter]:
    actors.sync.ref(counter).add(runtime.sync.current_cluster().run(abs, -10))
    return [counter]


async def sleep_on_asyncio() -> None:
    await asyncio.sleep(1)
