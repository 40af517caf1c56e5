"""The quick items of a `map` travel in batches, and each still behaves as a task of its own."""

import contextvars
import os
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import trio

import actors
from tests.clusters import eventually

ALONE = {"resources": {"left": 100}}
"""A node has 100 of this, so one worker runs all the items."""
seen = contextvars.ContextVar("seen", default=None)


def note(log: Path, number: int) -> None:
    with log.open("a") as file:
        file.write(f"{number}\n")


def noted(log):
    return [int(each) for each in log.read_text().split()]


async def mapped(cluster, function, items, **options):
    async with cluster.map(function, items, return_errors=True, **options) as results:
        return [each async for each in results]


def invert(log: Path, number: int) -> float:
    note(log, number)
    return "text" if number == 77 else 1 / (number % 10)


async def test_each_item_has_its_own_result_or_error(cluster, tmp_path):
    items = [*range(100), "wrong", *range(100, 120)]
    found = await mapped(cluster, partial(invert, tmp_path / "log"), items, **ALONE)
    assert len(found) == len(items)
    for index, (item, outcome) in enumerate(zip(items, found, strict=True)):
        if item in (77, "wrong"):
            assert isinstance(outcome, actors.EncodingError)
            assert outcome.path == ("return" if item == 77 else "number")
        elif item % 10:
            assert outcome == invert(tmp_path / "plain", item)
        else:
            assert isinstance(outcome, ZeroDivisionError) and "in invert" in outcome.remote_traceback
            assert outcome.__notes__[-1] == f"This was the map's item at index {index}: {item}"
    assert sorted(noted(tmp_path / "log")) == list(range(120))


async def look_around(number: int) -> tuple[int | None, str | None]:
    before = seen.get()
    seen.set(number)
    return before, actors.current_request_id()


async def test_each_item_has_its_own_context_and_request_id(cluster):
    befores, ids = zip(*await mapped(cluster, look_around, range(200), **ALONE), strict=True)
    assert (set(befores), len(set(ids))) == ({None}, 200)
    with actors.use_request_id("mine"):
        assert set(await mapped(cluster, look_around, range(200), **ALONE)) == {(None, "mine")}


def die_twice(log: Path, how: str, number: int) -> int:
    note(log, number)
    if number == 100 and noted(log).count(number) <= 2:
        (os._exit if how == "process" else sys.exit)(1)
    return number


@pytest.mark.parametrize(("how", "retries"), [("process", 1), ("process", 2), ("actor", 0)])
async def test_only_the_item_that_ends_its_worker_uses_retries(cluster, tmp_path, how, retries):
    log = tmp_path / "log"
    found = await mapped(cluster, partial(die_twice, log, how), range(200), retries=retries, **ALONE)
    assert sorted(noted(log)) == sorted([*range(200), *[100] * retries])
    if retries < 2:
        assert isinstance(found[100], actors.ActorDied) and found[100].may_have_run
        found[100] = 100
    assert found == list(range(200))


def wait_for_the_next(log: Path, number: int) -> int:
    note(log, number)
    while number == 200 and len(noted(log)) < 260:
        time.sleep(0.01)
    return number


async def test_items_do_not_wait_behind_a_slow_one(cluster, tmp_path):
    function = partial(wait_for_the_next, tmp_path / "log")
    with trio.fail_after(60):
        assert await mapped(cluster, function, range(260), resources={"left": 50}) == list(range(260))
    assert sorted(noted(tmp_path / "log")) == list(range(260))


async def hang_at_100(log: Path, number: int) -> int:
    note(log, number)
    if number == 100:
        try:
            await trio.sleep_forever()
        finally:
            note(log, -1)
    return number


async def test_a_timeout_is_for_one_item_and_leaving_cancels_the_rest(cluster, tmp_path):
    found = await mapped(cluster, partial(hang_at_100, tmp_path / "a"), range(150), timeout=0.2, **ALONE)
    assert isinstance(found.pop(100), TimeoutError)
    assert found == [*range(100), *range(101, 150)]

    log = tmp_path / "b"
    async with cluster.map(partial(hang_at_100, log), range(150), **ALONE):
        await eventually(lambda: log.exists() and 100 in noted(log))
    await cluster.run(note, log, -2, **ALONE)
    found = noted(log)
    assert found[found.index(100) :] == [100, -1, -2]


def total(numbers: list[int]) -> int:
    return sum(numbers)


async def test_an_item_is_read_as_it_is_taken(cluster):
    def refill():
        buffer = [0]
        for buffer[0] in range(50):
            yield buffer

    assert await mapped(cluster, total, refill()) == list(map(total, refill()))
