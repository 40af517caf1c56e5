"""A call that synchronous code makes through an ordinary ref, and never awaits, is not lost in silence."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import actors
import runtime


class Progress(actors.Actor):
    count = 0

    async def add(self) -> int:
        self.count += 1
        return self.count


def drops(ref):
    ref.add()


def keeps_in_a_variable(ref):
    total = ref.add()  # noqa: F841


def returns_in_a_list(ref):
    return [ref.add(), ref.add()]


def never_returns(ref):
    while True:
        ref.add()


def takes_for_the_result(ref):
    return ref.add() + 1


def tells(ref):
    actors.tell(ref.add)


def asks_the_cluster(ref):
    runtime.current_cluster().status()


def drops_on_another_thread(ref):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(drops, ref).result()


def awaits_in_every_way(ref):
    actors.sync.ref(ref).add()
    asyncio.run(ref.add())
    trio.run(ref.add)
    asyncio.run(actors.tell(ref.add))
    ref.add().close()
    return actors.sync.ref(ref).add()


def returns_the_call(ref):
    return ref.add()


class Blocking(actors.Actor):
    @actors.blocking
    def run(self, name: str, ref: Progress):
        return globals()[name](ref)

    @actors.blocking
    @actors.stream
    def items(self, ref: Progress):
        ref.add()
        yield 1

    @actors.blocking
    def call_self(self, ref: Progress):
        self.run("drops", ref)


MISTAKES = {
    drops: r"Progress\(\w+\).add\(\) was never awaited.*actors.sync.ref",
    keeps_in_a_variable: "actors.sync.ref",
    returns_in_a_list: "actors.sync.ref",
    never_returns: "actors.sync.ref",
    takes_for_the_result: "actors.sync.ref",
    tells: "actors.sync.tell",
    asks_the_cluster: "Cluster.status.*runtime.sync",
}


async def test_a_task_or_blocking_method_fails_and_names_the_remedy(cluster):
    ref, blocking = await cluster.spawn(Progress), await cluster.spawn(Blocking)
    for mistake, advice in MISTAKES.items():
        with pytest.raises(actors.RemoteError, match=advice):
            await cluster.run(mistake, ref)
        with pytest.raises(actors.RemoteError, match=advice):
            await blocking.run(mistake.__name__, ref)
    with pytest.raises(RuntimeError, match="actors.sync.ref"):
        await cluster.run(drops_on_another_thread, ref)
    with pytest.raises(RuntimeError, match="actors.sync.ref"):
        async with blocking.items(ref) as items:
            await anext(items)
    with pytest.raises(RuntimeError, match="Blocking.run.*never awaited"):
        await blocking.call_self(ref)
    assert await cluster.run(awaits_in_every_way, ref) == 5
    assert await blocking.run("awaits_in_every_way", ref) == 10
    assert await cluster.run(returns_the_call, ref) == 11


async def test_other_synchronous_code_gets_a_warning(supervisor):
    ref = await supervisor.spawn(Progress)
    with pytest.warns(RuntimeWarning, match="actors.sync.ref"):
        await trio.to_thread.run_sync(drops, ref)


async def test_a_call_that_was_handed_on_still_runs_after_its_maker_has_failed(supervisor):
    handed_on = []

    class Maker(actors.Actor):
        @actors.blocking
        def make(self, ref: Progress):
            handed_on.append(ref.add())
            raise KeyError("unrelated")

    ref, maker = await supervisor.spawn(Progress), await supervisor.spawn(Maker)
    with pytest.raises(KeyError):
        await maker.make(ref)
    assert await trio.to_thread.run_sync(asyncio.run, handed_on.pop()) == 1
