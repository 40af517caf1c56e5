import contextvars
import sqlite3
import threading
from collections.abc import Iterator

import actors

local = threading.local()
variable = contextvars.ContextVar("variable")


class Generator(actors.Actor, concurrency=4):
    def __init__(self, probe):
        pass

    @actors.blocking
    @actors.stream
    def steps(self, name: str) -> Iterator[tuple[str, str]]:
        local.name, token = name, variable.set(name)
        for _ in range(50):
            yield local.name, variable.get()
        variable.reset(token)


class Database(actors.Actor):
    @actors.blocking
    def __init__(self, probe):
        self.connection = sqlite3.connect(":memory:")

    @actors.blocking
    def query_and_close(self) -> int:
        [[answer]] = self.connection.execute("select 42")
        self.connection.close()
        return answer


class Subclass(Database):
    def __init__(self, probe):
        super().__init__(probe)


async def test_each_blocking_stream_keeps_its_thread_and_context(spawn):
    generator = await spawn(Generator)
    async with generator.steps("a") as first, generator.steps("b") as second:
        pairs = [(step, await anext(second)) async for step in first]
    assert pairs == [(("a", "a"), ("b", "b"))] * 50


async def test_a_blocking_constructor_runs_on_the_thread_of_the_blocking_methods(spawn):
    for cls in Database, Subclass:
        assert await (await spawn(cls)).query_and_close() == 42
