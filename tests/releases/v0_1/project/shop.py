"""A user's application, written for release 0.1.0. The stores hold their own copy of it."""

import enum
import os
import pathlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import actors
import actors.testing  # A record is decoded only if its module has been imported.
import runtime
import runtime.autoscaler.providers


class Size(enum.Enum):
    SMALL = 1
    LARGE = 2


@dataclass(frozen=True)
class Item:
    name: str
    price: int
    size: Size = Size.SMALL


class Prices(actors.Actor, concurrency=4):
    def __init__(self, items: list[Item], *, currency: str):
        self.items = {each.name: each for each in items}
        self.currency = currency

    @runtime.endpoint
    @actors.idempotent
    async def price(self, name: str) -> str:
        if name not in self.items:
            raise runtime.HTTPError(404, f"there is no {name}")
        return f"{self.items[name].price} {self.currency}"

    @runtime.endpoint
    @actors.stream
    async def names(self) -> AsyncIterator[str]:
        for name in self.items:
            yield name

    @runtime.endpoint
    @actors.batched(max_size=4)
    async def double(self, numbers: list[int]) -> list[int]:
        return [2 * each for each in numbers]

    @runtime.endpoint
    @actors.shielded
    async def reverse(self, data: bytes) -> bytes:
        return data[::-1]

    @runtime.endpoint
    @actors.blocking
    def environment(self) -> dict[str, str]:
        import pinned_module
        import pinned_wheel

        return {
            "pip": pinned_wheel.SOURCE,
            "py_modules": pinned_module.SOURCE,
            "working_dir": pathlib.Path("motto.txt").read_text().strip(),
            "env_vars": os.environ["MODE"],
            "pass_env": os.environ.get("PASSED", ""),
        }


class Counter(actors.Actor):
    def __init__(self, start: int = 0):
        self.total = start

    async def add(self, amount: int) -> int:
        self.total += amount
        return self.total


class Holder(actors.Actor):
    """Its last two parameters have no annotation, so the classes in them are found by module path."""

    def __init__(self, counter: Counter, prices: Prices, refs, records):
        self.counter, self.prices, self.refs, self.given = counter, prices, refs, records

    async def add(self, amount: int) -> int:
        return await self.counter.add(amount)

    async def ask_prices(self, name: str) -> list[str]:
        return [await each.price(name) for each in (self.prices, self.refs["keyed"])]

    async def cause_of(self, name: str) -> actors.Cause:
        return await actors.wait_dead(self.refs[name])

    async def records(self):
        return self.given
