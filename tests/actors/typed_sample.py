"""A program for the type checker. A line that must be refused ends with the code of its error."""

from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import assert_type

import actors
import runtime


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
    assert_type(actors.sync.submit(model.add, by=2), Future[int])
    assert_type(actors.sync.submit(model.crunch, b""), Future[float])
    assert_type(actors.sync.submit(model.measure, ""), Future[int])
    actors.sync.tell(model.add, by=2)
    actors.sync.submit(model.add, "one")  # arg-type
    actors.sync.submit(model.words, 1)  # arg-type
    actors.sync.tell(model.add, step=1)  # call-arg


def halve(number: int) -> float:
    return number / 2


async def spell(number: int) -> str:
    return str(number)


def script(cluster: runtime.sync.Cluster) -> None:
    model: Model = cluster.spawn(Model, 10, name="model", detached=True)
    assert_type(cluster.run(model.add, 1), int)
    assert_type(cluster.submit(model.add, 1), Future[int])
    assert_type(cluster.submit(halve, 1, retries=2), Future[float])
    assert_type(cluster.submit(spell, 1), Future[str])
    assert_type(cluster.submit(model.crunch, b""), Future[float])
    with cluster.map(halve, [1], ordered=False) as halves, cluster.map(model.measure, [""]) as sizes:
        assert_type(next(halves), float)
        assert_type(next(sizes), int)
    with cluster.map(spell, [1], return_errors=True) as outcomes:
        assert_type(next(outcomes), str | Exception)
    actors.sync.submit(cluster.lookup(Model, "model").add, 1).result().bit_length()
    cluster.run(model.add, "one")  # arg-type
    cluster.submit(halve, "one")  # arg-type
    cluster.submit(halve, 1, retires=2)  # call-overload
    cluster.map(halve, ["one"])  # arg-type
    cluster.map(halve, [1], orderd=False)  # call-overload
    cluster.spawn(Model, restart="always")  # arg-type
    cluster.deploy(Model, replica=2)  # call-arg


async def on_a_cluster(cluster: runtime.Cluster) -> None:
    assert_type(await cluster.list_actors(Model), list[Model])
    async with cluster.map(halve, [1], return_errors=True) as outcomes:
        assert_type(await anext(outcomes), float | Exception)
