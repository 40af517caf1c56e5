"""The applications that the dashboard is shown."""

import os
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import trio

import actors
import runtime


class Model(actors.Actor, concurrency=4):
    def __init__(self, seconds: float = 0.0):
        self.seconds = seconds

    @runtime.endpoint
    async def predict(self, then: str = "") -> int:
        await trio.sleep(self.seconds * random.lognormvariate(0, 0.4))
        if then == "hang":
            await trio.sleep_forever()
        if then == "raise":
            raise ValueError("the model is confused")
        return 1

    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                await send({"type": "http.response.start", "status": int(scope["path"][-3:]), "headers": []})
                await send({"type": "http.response.body"})

        return app

    async def chatter(self, lines: int) -> None:
        os.write(
            1, "".join(f"line {n}: {'needle' if n % 1000 == 7 else 'hay'}\n" for n in range(lines)).encode()
        )

    async def block_until(self, flag: Path) -> None:
        while not flag.exists():
            time.sleep(0.1)

    @actors.stream
    async def keep(self, value: bytes) -> AsyncIterator[int]:
        yield len(value)
        await trio.sleep_forever()


@dataclass
class Chat:
    lines: int = 0


class Room(actors.Actor, keyed=True):
    state: Chat

    async def say(self) -> int:
        self.state.lines += 1
        actors.set_timer("idle", 3600, self.expire)
        return self.state.lines

    async def expire(self) -> None:
        del self.state
