"""Tasks on real workers."""

import copy
import math
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import trio

import actors
import runtime
from runtime.autoscaler.providers import Instance, NodeType
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone
from tests.runtime.cast import Counter, used

# A node has 100 of this, so these tasks go one at a time.
ALONE = {"resources": {"left": 100}}


@dataclass
class Point:
    x: int


def square(n: int) -> int:
    return n * n


async def shift(point: Point, by: int = 1) -> Point:
    return Point(point.x + by)


def pid(_: object = None) -> int:
    return os.getpid()


def fail(n: int) -> int:
    raise KeyError(n)


def unsendable() -> int:
    return "text"


def note_and_sleep(log: Path, seconds: float) -> int:
    with log.open("a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(seconds)
    return os.getpid()


def die_at_first(log: Path, deaths: int) -> int:
    note_and_sleep(log, 0)
    if len(log.read_text().split()) <= deaths:
        os._exit(9)
    return len(log.read_text().split())


async def wait_for(flag: Path) -> int:
    flag.with_suffix(".started").write_text(str(os.getpid()))
    try:
        await eventually(flag.exists, 100)
    except trio.Cancelled:
        flag.with_suffix(".cancelled").touch()
        raise
    return os.getpid()


async def touch(flag: Path) -> None:
    flag.touch()


async def fibonacci(n: int) -> int:
    if n < 2:
        return n
    async with runtime.current_cluster().map(fibonacci, [n - 1, n - 2]) as parts:
        return sum([part async for part in parts])


async def bump(counter: Counter) -> int:
    return await counter.add()


async def started_pid(flag):
    path = flag.with_suffix(".started")
    return int(await eventually(lambda: path.exists() and path.read_text()))


async def test_plain_async_partial_and_built_in_functions(cluster):
    assert await cluster.run(square, 3) == 9
    assert await cluster.run(partial(shift, by=2), Point(1)) == Point(3)
    assert await cluster.run(math.hypot, 3, 4) == 5
    assert await cluster.run(bump, await cluster.spawn(Counter, 5)) == 6


async def test_a_worker_knows_a_providers_records_without_importing_their_package(cluster):
    for record in NodeType("small", {"CPU": 1}), Instance("small-1", "small"):
        assert await cluster.run(copy.copy, record) == record


async def test_a_worker_is_reused_and_holds_nothing_between_leases(cluster):
    first = await cluster.run(pid, **ALONE)

    async def nothing_is_held():
        return await used(cluster) == 0

    await eventually(nothing_is_held)
    assert await cluster.run(pid, **ALONE) == first != os.getpid()


async def test_errors_reach_the_caller_and_are_never_retried(cluster):
    with pytest.raises(KeyError) as caught:
        await cluster.run(fail, 1, retries=3)
    assert "in fail" in caught.value.remote_traceback
    for function, args, path in (square, ["3"], "n"), (unsendable, [], "return"):
        with pytest.raises(actors.EncodingError) as caught:
            await cluster.run(function, *args)
        assert caught.value.path == path
    with pytest.raises(TypeError, match="no option 'n'"):
        await cluster.run(square, n=1)


async def test_work_that_can_never_run_is_refused(cluster):
    with pytest.raises(runtime.Infeasible, match="GPU"):
        await cluster.run(square, 1, resources={"GPU": 1})
    with pytest.raises(runtime.Infeasible, match="zone"):
        async with cluster.map(square, range(1000), labels={"zone": "moon"}) as results:
            await anext(results)


async def test_a_task_is_run_again_only_as_often_as_it_says(cluster, tmp_path):
    assert await cluster.run(die_at_first, tmp_path / "twice", 2, retries=2) == 3
    with pytest.raises(actors.ActorDied, match="the task die_at_first; .* retries=") as caught:
        await cluster.run(die_at_first, tmp_path / "once", 1)
    assert (caught.value.may_have_run, caught.value.cause) == (True, actors.ProcessExited(code=9))
    assert len((tmp_path / "once").read_text().split()) == 1


def die_at(number_and_log: tuple[int, Path]) -> int:
    number, log = number_and_log
    with log.open("a") as file:
        file.write(f"{number}\n")
    return os._exit(1) if number == 150 else number


async def test_tasks_that_had_not_started_on_a_dead_worker_cost_no_retry(cluster, tmp_path):
    items = [(number, tmp_path / "log") for number in range(300)]
    async with cluster.map(die_at, items, return_errors=True, **ALONE) as results:
        found = [each async for each in results]
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(300))
    failed = {number: each for number, each in enumerate(found) if each != number}
    assert list(failed) == [150]
    assert {(type(each), each.may_have_run) for each in failed.values()} == {(actors.ActorDied, True)}


async def test_cancelling_an_async_task_keeps_its_worker(cluster, tmp_path):
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(cluster.run, wait_for, tmp_path / "flag", **ALONE))
        worker = await started_pid(tmp_path / "flag")
    await eventually((tmp_path / "flag.cancelled").exists)
    assert await cluster.run(pid, **ALONE) == worker


async def test_a_plain_task_that_is_cancelled_or_overruns_loses_its_worker(cluster, tmp_path):
    log = tmp_path / "log"
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(cluster.run, note_and_sleep, log, 600, **ALONE))
        await eventually(lambda: log.exists() and log.read_text())
    with pytest.raises(TimeoutError, match="longer than 0.5 s"):
        await cluster.run(note_and_sleep, log, 600, timeout=0.5, **ALONE)
    await wait_gone(*map(int, log.read_text().split()))
    assert await cluster.run(square, 2, **ALONE) == 4


async def test_tasks_sent_ahead_do_not_wait_behind_a_slow_one(cluster, tmp_path):
    async def step(index):
        flag = tmp_path / "flag"
        await cluster.run(*{200: (wait_for, flag), 201: (touch, flag)}.get(index, (square, index)))

    async with trio.open_nursery() as nursery:
        for index in range(202):
            nursery.start_soon(step, index)
            await trio.lowlevel.checkpoint()
    assert (tmp_path / "flag.started").exists()


async def test_on_one_cpu_a_task_awaits_its_subtasks(tmp_path, no_leaks):
    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        assert await cluster.run(fibonacci, 4) == 3


async def test_a_large_request_does_not_starve_behind_an_endless_queue_of_small_ones(cluster):
    async def keep_busy():
        async with cluster.map(time.sleep, iter(lambda: 0.05, None), resources={"left": 30}) as results:
            async for _ in results:
                progress.append(None)

    progress = []
    async with actors.open_background() as nursery:
        nursery.start_soon(keep_busy)
        await eventually(lambda: len(progress) > 10)
        with trio.fail_after(30):
            assert await cluster.run(square, 2, **ALONE) == 4
            # The same shape as the queue's, from other code.
            assert await cluster.run(square, 2, resources={"left": 30}) == 4
            await actors.stop(await cluster.spawn(Counter, **ALONE))
        progress.clear()
        await eventually(lambda: progress)


async def test_the_head_sees_a_backlog_as_one_demand(cluster):
    await cluster.spawn(Counter, **ALONE)

    async def demands():
        found = [(each.resources, each.count) for each in (await cluster.status()).demands]
        return found == [({"CPU": 1, "left": 100}, 2000)]

    async with actors.open_background() as nursery:
        for number in range(2000):
            nursery.start_soon(partial(cluster.run, square, number, **ALONE))
        await eventually(demands)

    async def no_demands():
        return not (await cluster.status()).demands

    await eventually(no_demands)


async def test_a_task_moves_when_its_node_dies_and_outlasts_a_head_restart(tmp_path, no_leaks):
    flag, results = tmp_path / "flag", []

    async def run():
        results.append(await cluster.run(wait_for, flag, retries=1))

    async with open_rig(tmp_path / "home", {"CPU": 1}) as rig, rig.connect() as cluster:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            first = await started_pid(flag)
            flag.with_suffix(".started").unlink()
            sigkill(rig.nodes[0].pid)
            await wait_gone(first)
            await rig.add_node({"CPU": 1})
            second = await started_pid(flag)
            await rig.kill_head()
            await rig.start_head()
            flag.touch()
        assert results == [second]
        assert await cluster.run(square, 3) == 9
    assert not is_alive(second)


async def test_map_over_a_pool_waits_out_overload(cluster):
    async with (
        cluster.open_pool(Counter, max_ongoing=2, max_queued=2) as pool,
        cluster.map(pool.add, [1] * 20, max_in_flight=8) as results,
    ):
        assert sorted([each async for each in results]) == list(range(1, 21))
        with pytest.raises(TypeError, match="retries is for functions"):
            cluster.map(pool.add, [], retries=1)
