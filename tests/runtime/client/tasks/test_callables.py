"""Tasks that a worker cannot import by name."""

import functools
import operator
import os
import random
import threading
from dataclasses import dataclass
from random import random as draw

import pytest
import trio
import trio.lowlevel

import actors

ONE_WORKER = {"resources": {"left": 100}}


@dataclass
class Scale:
    factor: int

    def __call__(self, x: int) -> int:
        return self.factor * x

    async def shifted(self, x: int) -> "Scale":
        await trio.lowlevel.checkpoint()
        return Scale(self.factor + x)


class CountsPickles:
    count = 0

    def __reduce__(self):
        type(self).count += 1
        return int, (7,)


async def test_each_kind_of_callable_gives_what_it_gives_here(cluster):
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    @functools.cache
    def cached(n):
        return n + 1

    offset = 10
    for function in (
        lambda x: x + offset,
        lambda x, offset=3: Scale(x + offset),
        factorial,
        cached,
        Scale(2),
        Scale(3).__call__,
        functools.partial(lambda a, b: a - b, 20),
        operator.methodcaller("bit_length"),
        "{:03}".format,
        {5: "five"}.get,
    ):
        assert await cluster.run(function, 5) == function(5)
    assert await cluster.run(Scale(1).shifted, 2) == Scale(3)


async def test_a_loop_of_lambdas_takes_new_values_and_uses_one_worker(cluster):
    seen, pids = [], set()
    for number in range(10):
        seen.append(number)
        total, pid = await cluster.run(lambda: (sum(seen), os.getpid()), **ONE_WORKER)
        assert total == sum(seen)
        pids |= {pid, await cluster.run(lambda: os.getpid(), **ONE_WORKER)}
    assert len(pids) == 1


async def test_a_run_changes_only_its_own_copy(cluster):
    seen = []
    for _ in range(2):
        assert await cluster.run(lambda: seen.append(1) or seen, **ONE_WORKER) == [1]
    assert seen == []


async def test_a_map_pickles_what_it_captures_once(cluster):
    captured, before = CountsPickles(), CountsPickles.count
    async with cluster.map(lambda x: x * captured, [1, 2.0, 3, "a"]) as results:
        assert [each async for each in results] == [7, 14.0, 21, "aaaaaaa"]
    assert CountsPickles.count == before + 1


async def test_random_numbers_are_not_the_same_in_every_task(cluster):
    for function in random.random, lambda: draw():
        assert await cluster.run(function, **ONE_WORKER) != await cluster.run(function, **ONE_WORKER)


async def test_a_local_class_comes_back_as_itself(cluster):
    @dataclass
    class Pair:
        left: int

    assert await cluster.run(lambda pair: Pair(pair.left + 1), Pair(1)) == Pair(2)


async def test_annotations_are_checked_and_errors_name_what_cannot_travel(cluster):
    with pytest.raises(actors.EncodingError, match="expected int"):
        await cluster.run(Scale(2), "text")
    lock = threading.Lock()
    with pytest.raises(actors.SpawnFailed, match="`lock` cannot be sent"):
        await cluster.run(lambda: lock.locked())
