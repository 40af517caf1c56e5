"""The actors under test. Workers import this module, so it leaves pytest out."""

import contextvars
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import trio

import actors
from tests.actors.probe import Probe, note_despite_cancellation

_variable = contextvars.ContextVar("variable", default="unset")


@dataclass
class Point:
    x: int
    y: int


class Refused(Exception):
    def __init__(self, reason, *, code):
        super().__init__(reason)
        self.code = code


class Subject(actors.Actor):
    limit = 3

    def __init__(self, probe: Probe, start: int = 0):
        self.probe = probe
        self.items = []
        self.total = start

    @asynccontextmanager
    async def lifespan(self):
        async with actors.open_background() as self.background:
            yield
        await self.probe.note("torn down")

    async def add(self, by: int = 1) -> int:
        self.total += by
        return self.total

    async def echo(self, value):
        return value

    async def shift(self, points: list[Point], *, by: int) -> list[Point]:
        return [Point(point.x + by, point.y) for point in points]

    async def keep(self, item) -> None:
        self.items.append(item)

    async def kept(self) -> list:
        return self.items

    async def hold(self, name: str = "call") -> str:
        """Occupy a turn until the probe hears `release <name>`."""
        try:
            await self.probe.note(f"{name} started")
            await self.probe.wait_for(f"release {name}")
        except trio.Cancelled:
            await note_despite_cancellation(self.probe, f"{name} cancelled")
            raise
        await self.probe.note(f"{name} finished")
        return name

    @actors.shielded
    async def hold_shielded(self) -> str:
        return await self.hold()

    @actors.idempotent
    async def hold_idempotent(self) -> str:
        return await self.hold()

    async def clean_up_slowly(self) -> None:
        try:
            await self.hold()
        finally:
            with trio.move_on_after(30, shield=True):
                await self.hold("clean-up")

    @actors.shielded
    async def fail_late(self) -> None:
        await self.hold()
        raise ValueError("too late")

    async def unclaimed(self) -> int:
        return actors.count_unclaimed_errors()

    async def refuse(self) -> None:
        raise Refused("no", code=7)

    async def fail_twice(self) -> None:
        raise ExceptionGroup("both", [ValueError(1), KeyError(2)])

    async def fail_in_nursery(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.refuse)

    async def fail_in_background(self) -> None:
        self.background.start_soon(self.refuse)

    async def time_out(self) -> None:
        with trio.fail_after(0):
            await trio.sleep_forever()

    async def lie(self) -> int:
        return "one"

    async def make_lock(self):
        return threading.Lock()

    async def relay(self, path: list, method: str, *args):
        """Call `method` on the last ref of `path`, by way of the others."""
        first, *rest = path
        return await (first.relay(rest, method, *args) if rest else getattr(first, method)(*args))

    async def relay_from_task(self, other: "Subject") -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(other.add)

    async def relay_later(self, other: "Subject") -> None:
        async def relay():
            await self.probe.note(f"added up to {await other.add()}")

        self.background.start_soon(relay)
        await trio.lowlevel.checkpoint()

    async def me(self) -> "Subject":
        return actors.current(self)

    async def tell_myself(self, times: int) -> None:
        for number in range(times):
            await actors.tell(actors.current(self).keep, number)

    async def stop_myself(self) -> str:
        await actors.stop(actors.current(self))
        return "asked"

    async def leave(self) -> str:
        actors.exit()
        return "leaving"

    async def crash(self) -> None:
        await self.probe.note("crashing")
        actors.exit(ValueError("on purpose"))
        await trio.sleep_forever()

    @actors.idempotent
    async def crash_idempotent(self) -> None:
        await self.crash()

    async def swap_variable(self, value: str) -> str:
        previous = _variable.get()
        _variable.set(value)
        return previous

    async def check_health(self) -> None:
        pass

    async def _private(self) -> None:
        pass

    def plain(self) -> None:
        pass


class Pair(Subject, concurrency=2):
    pass


class Cramped(Subject, mailbox=2):
    pass


class Impatient(Subject, grace=0.2):
    pass


class CallsItselfAtStart(Subject):
    @asynccontextmanager
    async def lifespan(self):
        await actors.current(self).add()
        yield


class TellsItselfAtStart(Subject):
    @asynccontextmanager
    async def lifespan(self):
        await actors.tell(actors.current(self).keep, "told")
        self.items.append("set up")
        yield


class FailsToStart(Subject):
    @asynccontextmanager
    async def lifespan(self):
        raise ValueError("no luck")
        yield


class StartsSlowly(Subject):
    @asynccontextmanager
    async def lifespan(self):
        await self.probe.note("starting")
        await self.probe.wait_for("may start", (await self.probe.notes()).count("starting"))
        yield


class Producer(Subject):
    @actors.stream
    async def count(self, end: int) -> AsyncIterator[int]:
        for number in range(end):
            yield number

    @actors.stream
    def count_plainly(self, end: int) -> Iterator[int]:
        yield from range(end)

    @actors.stream
    @actors.idempotent
    async def endless(self) -> AsyncIterator[int]:
        try:
            while True:
                self.total += 1
                yield self.total
        finally:
            await note_despite_cancellation(self.probe, "producer ended")

    @actors.stream
    async def from_nursery(self) -> AsyncIterator[int]:
        async def feed(send):
            try:
                while True:
                    await send.send(1)
            finally:
                await note_despite_cancellation(self.probe, "feeder ended")

        send, receive = trio.open_memory_channel(0)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(feed, send)
            async for item in receive:
                yield item

    @actors.idempotent
    @actors.stream
    async def after_hold(self) -> AsyncIterator[str]:
        yield await self.hold()

    @actors.stream
    async def then_refuse(self) -> AsyncIterator[int]:
        yield 1
        await self.refuse()

    @actors.stream
    async def then_lie(self) -> AsyncIterator[int]:
        yield 1
        yield "two"

    async def sum_own_stream(self) -> int:
        async with self.count(4) as numbers:
            return sum([number async for number in numbers])

    async def undecorated(self):
        yield


class Threaded(Subject):
    @actors.blocking
    def thread(self) -> int:
        return threading.get_ident()

    async def threads(self) -> tuple[int, int]:
        return threading.get_ident(), await self.thread()

    @actors.blocking
    def thread_by_way_of_the_loop(self) -> int:
        return trio.from_thread.run(self.thread)

    @actors.blocking
    def hold_thread(self, name: str) -> str:
        return trio.from_thread.run(self.hold, name)

    @actors.blocking
    def spin(self) -> None:
        trio.from_thread.run(self.probe.note, "spinning")
        try:
            while True:
                trio.from_thread.check_cancelled()
                time.sleep(0.001)
        finally:
            self.items.append("stopped spinning")

    @actors.blocking
    def divide(self, by: int) -> float:
        return 1 / by

    @actors.blocking
    def leave_from_thread(self) -> None:
        actors.exit()

    @actors.stream
    @actors.blocking
    def thread_stream(self) -> Iterator[int]:
        try:
            while True:
                yield threading.get_ident()
        finally:
            trio.from_thread.run(self.probe.note, ("closed on", threading.get_ident()))

    @actors.blocking
    @actors.stream
    def count(self, end: int) -> Iterator[int]:
        yield from range(end)

    @actors.batched(max_size=2, max_wait=600)
    @actors.blocking
    def batch_outside(self, items: list[int]) -> list[list[int]]:
        return [sorted(items)] * len(items)

    @actors.idempotent
    @actors.blocking
    @actors.batched(max_size=2, max_wait=600)
    def batch_inside(self, items: list[int]) -> list[list[int]]:
        return [sorted(items)] * len(items)


class ManyThreads(Threaded, concurrency=45):
    pass


class Batcher(Subject):
    @actors.batched(max_size=3, max_wait=600)
    async def in_threes(self, items: list[int]) -> list[tuple[int, int]]:
        return [(item, len(items)) for item in items]

    @actors.batched(max_size=3, max_wait=0.01)
    async def soon(self, items: list[int]) -> list[int]:
        self.items.append(items)
        return items

    @actors.batched(max_size=100, max_wait=600)
    async def patiently(self, items: list[int]) -> list[int]:
        await self.probe.note(items)
        self.items.append(items)
        return items

    @actors.batched(max_size=2, max_wait=600)
    async def judge(self, items: list[str]) -> list[str | Exception]:
        if "raise" in items:
            raise KeyError("all")
        return [ValueError(item) if item == "bad" else item for item in items if item != "omit"]

    @actors.batched(max_size=2, max_wait=600)
    async def held(self, items: list[int]) -> list[int]:
        await self.hold("batch")
        return items

    async def own_batch(self) -> tuple[int, int]:
        return await self.in_threes(5)
