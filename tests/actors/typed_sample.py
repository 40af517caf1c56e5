"""A program for the type checker. A line that must be refused ends with the code of its error."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import assert_type

import actors


class Model(actors.Actor, concurrency=2):
    def __init__(self, size: int = 0) -> None:
        self.size = size

    async def add(self, by: int = 1) -> int:
        return int(assert_type(await self.crunch(b""), float))

    @actors.idempotent
    @actors.shielded
    async def name(self) -> str:
        return ""

    @actors.stream
    async def words(self, count: int) -> AsyncIterator[str]:
        yield ""

    @actors.idempotent
    @actors.stream
    def plain_words(self, count: int) -> Iterator[str]:
        yield ""

    @actors.stream
    @actors.blocking
    def slow_words(self, count: int) -> Iterator[str]:
        yield ""

    @actors.blocking
    @actors.stream
    def other_slow_words(self, count: int) -> Iterator[str]:
        yield ""

    @actors.blocking
    def crunch(self, data: bytes) -> float:
        return 0.0

    @actors.batched()
    async def measure(self, texts: list[str]) -> list[int]:
        return []

    @actors.batched()
    async def try_measure(self, texts: list[str]) -> list[int | Exception]:
        return []

    @actors.batched(max_size=4)
    @actors.blocking
    def slow_measure(self, texts: list[str]) -> list[int]:
        return []

    @actors.idempotent
    @actors.blocking
    @actors.batched(max_size=4)
    def other_slow_measure(self, texts: list[str]) -> list[int]:
        return []


async def right(supervisor: actors.Supervisor) -> None:
    model = assert_type(await supervisor.spawn(Model, 10, name="model", restart="transient"), Model)
    assert_type(await supervisor.spawn(Model), Model)
    assert_type(await supervisor.spawn(partial(Model, size=10)), Model)
    assert_type(actors.current(model), Model)
    assert_type(await model.add(by=2), int)
    assert_type(await model.name(), str)
    assert_type(await model.crunch(b""), float)
    assert_type(await model.measure(""), int)
    assert_type(await model.try_measure(""), int)
    assert_type(await model.slow_measure(""), int)
    assert_type(await model.other_slow_measure(""), int)
    async with model.words(1) as words, model.plain_words(1) as plain:
        assert_type(await anext(words), str)
        assert_type(await anext(plain), str)
    async with model.slow_words(1) as slow, model.other_slow_words(1) as other:
        assert_type(await anext(slow), str)
        assert_type(await anext(other), str)
    await actors.tell(model.add, by=2)
    await actors.tell(model.measure, "")
    await actors.tell(model.crunch, b"")


async def wrong(supervisor: actors.Supervisor, model: Model) -> None:
    await supervisor.spawn(Model, "ten")  # arg-type
    await supervisor.spawn(Model, restart="always")  # arg-type
    await model.add("one")  # arg-type
    await model.add(step=1)  # call-arg
    await model.subtract(1)  # attr-defined
    await model.crunch("text")  # arg-type
    await model.measure(["a list"])  # arg-type
    await model.other_slow_measure(1)  # arg-type
    model.words("one")  # arg-type
    await model.words(1)  # misc
    await actors.tell(model.add, "one")  # arg-type
    await actors.tell(model.words, 1)  # arg-type


def synchronous(model: Model) -> None:
    assert_type(actors.sync.info(model), actors.ActorInfo)
    with actors.sync.open_supervisor() as supervisor, supervisor.events() as events:
        supervisor.spawn(Model, 10)
        assert_type(next(events), actors.SupervisorEvent)
        supervisor.spawn(Model, "ten")  # arg-type
