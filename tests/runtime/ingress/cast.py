"""The actors that the tests serve."""

import asyncio
import enum
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import trio

import actors
import runtime


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


@dataclass
class Part:
    name: str
    size: Size = Size.SMALL
    parts: list["Part"] = field(default_factory=list)


@dataclass
class Order:
    part: Part
    count: int
    due: datetime | None = None
    speed: Literal["slow", "fast"] = "slow"
    place: tuple[float, float] = (0.0, 0.0)


class Traced(actors.Actor):
    """Its handlers leave a trace of how far they got."""

    def __init__(self):
        self._trace = []

    @runtime.endpoint
    async def trace(self) -> list[str]:
        return self._trace

    @contextmanager
    def tracing(self, tag):
        self._trace.append(f"{tag} started")
        try:
            yield
        except (trio.Cancelled, asyncio.CancelledError):
            self._trace.append(f"{tag} cancelled")
            raise


class Shop(Traced, concurrency=16):
    """Sells <parts>."""

    @runtime.endpoint
    async def add(self, a: int, b: int = 1) -> int:
        """Adds two numbers."""
        return a + b

    @runtime.endpoint
    async def order(self, order: Order) -> Order:
        return order

    @runtime.endpoint
    async def pid(self) -> int:
        return os.getpid()

    @runtime.endpoint
    @actors.idempotent
    async def pid_again(self) -> int:
        return os.getpid()

    async def private(self) -> str:
        return "secret"

    @runtime.endpoint
    @actors.batched(max_size=4)
    async def shout(self, texts: list[str]) -> list[str | Exception]:
        assert runtime.current_request() is None
        return [text.upper() if text else runtime.HTTPError(400, "say something") for text in texts]

    @runtime.endpoint
    async def reverse(self, data: bytes) -> bytes:
        return data[::-1]

    @runtime.endpoint
    async def header(self, name: str) -> str | None:
        await trio.lowlevel.checkpoint()
        request = runtime.current_request()
        return request.headers.get(name) if request else "no request"

    @runtime.endpoint
    @actors.blocking
    def id_on_thread(self) -> str:
        return runtime.current_request().id

    @runtime.endpoint
    @actors.stream
    @actors.blocking
    def ids(self) -> Iterator[str]:
        for _ in range(2):
            yield runtime.current_request().id

    @runtime.endpoint
    async def refuse(self, status: int, message: str = "") -> None:
        raise runtime.HTTPError(status, message)

    @runtime.endpoint
    async def fail(self, how: str, return_code: int = 0) -> int:
        errors = {
            "raise": ValueError("password=hunter2"),
            "timeout": TimeoutError("hunter2"),
            "encoding": actors.EncodingError("hunter2", "how"),
            "overloaded": actors.Overloaded("hunter2"),
        }
        if how in errors:
            raise errors[how]
        return "hunter2"

    @runtime.endpoint
    async def hang(self, tag: str) -> None:
        with self.tracing(tag):
            await trio.sleep_forever()

    @runtime.endpoint
    @actors.stream
    async def say(self, words: list[str], then: str = "end") -> AsyncIterator[str]:
        with self.tracing(then):
            for word in words:
                yield word
            if then == "raise":
                raise ValueError("password=hunter2")
            if then == "refuse":
                raise runtime.HTTPError(403, "no")
            if then != "end":
                await trio.sleep_forever()

    @runtime.endpoint
    @actors.stream
    async def flood(self, tag: str) -> AsyncIterator[str]:
        with self.tracing(tag):
            for _ in range(5000):
                yield "x" * 65536

    @runtime.endpoint
    @actors.stream
    async def tick(self, count: int, pause: float = 0.0) -> AsyncIterator[int]:
        for number in range(count):
            await trio.sleep(pause)
            yield number


class Gate(actors.Actor, concurrency=4):
    def __init__(self):
        self._entered = trio.Event()
        self._opened = trio.Event()

    @runtime.endpoint
    async def enter(self) -> str:
        self._entered.set()
        await self._opened.wait()
        return "through"

    async def wait_entered(self) -> None:
        await self._entered.wait()

    async def open(self) -> None:
        self._opened.set()


class Bare(actors.Actor):
    """An app with no framework and no lifespan, which takes one request at a time."""

    def __init__(self):
        self._inside = 0

    @runtime.asgi
    def app(self):
        return self._answer

    async def _answer(self, scope, receive, send):
        assert scope["type"] == "http"
        if scope["path"] == "/silent":
            return
        await send({"type": "http.response.start", "status": 200})
        for _ in range(3):
            self._inside += 1
            await trio.sleep(0.005)
            inside, self._inside = self._inside, self._inside - 1
            await send({"type": "http.response.body", "body": b"%d" % inside, "more_body": True})
        if scope["path"] != "/unfinished":
            await send({"type": "http.response.body"})
