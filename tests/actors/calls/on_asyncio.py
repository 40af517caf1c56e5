"""The cast again, with `loop="asyncio"`, and asyncio's ways in the few methods that use Trio's."""

import asyncio
import functools
import types
from collections.abc import AsyncIterator

import trio

import actors
from tests.actors.calls.cast import Subject, Threaded


class Ways(actors.Actor):
    async def hold(self, name: str = "call") -> str:
        try:
            await self.probe.note(f"{name} started")
            await self.probe.wait_for(f"release {name}")
        except asyncio.CancelledError:
            await self.probe.note(f"{name} cancelled")
            raise
        await self.probe.note(f"{name} finished")
        return name

    async def clean_up_slowly(self) -> None:
        try:
            await self.hold()
        finally:
            await self.hold("clean-up")

    async def fail_in_nursery(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.refuse())

    async def time_out(self) -> None:
        raise trio.TooSlowError

    async def relay_from_task(self, other: Subject) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(other.add())

    async def relay_later(self, other: Subject) -> None:
        async def relay():
            await self.probe.note(f"added up to {await other.add()}")

        self.background.start_soon(relay)
        await asyncio.sleep(0)

    async def crash(self) -> None:
        await self.probe.note("crashing")
        actors.exit(ValueError("on purpose"))
        await asyncio.Event().wait()

    @actors.stream
    @actors.idempotent
    async def endless(self) -> AsyncIterator[int]:
        try:
            while True:
                self.total += 1
                yield self.total
        finally:
            await self.probe.note("producer ended")

    @actors.stream
    async def from_nursery(self) -> AsyncIterator[int]:
        async def feed():
            try:
                while True:
                    await queue.put(1)
            finally:
                await self.probe.note("feeder ended")

        queue = asyncio.Queue(1)
        async with asyncio.TaskGroup() as group:
            group.create_task(feed())
            while True:
                yield await queue.get()


def on_asyncio(cls):
    if isinstance(cls, functools.partial):
        return functools.partial(on_asyncio(cls.func), **cls.keywords)
    # Threads reach back through `trio.from_thread`, which runs what they ask for on Trio.
    ways = {} if issubclass(cls, Threaded) else vars(Ways)
    methods = {name: each for name, each in ways.items() if hasattr(cls, name) and not name.startswith("_")}
    return types.new_class(cls.__name__, (cls,), {"loop": "asyncio"}, lambda body: body.update(methods))
