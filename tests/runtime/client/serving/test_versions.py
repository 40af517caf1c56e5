"""Dividing requests and keys between versions, and between replicas that replace each other."""

from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial

import pytest
import trio

import runtime
from runtime.model.serving._spec import Split
from tests.runtime.client.serving.stage import gather, open_stage


@asynccontextmanager
async def open_canary(old, new, share, **options):
    """The replicas are named old0, old1 and so on, and new0, new1 and so on."""
    async with open_stage("", **options) as stage:
        for version, count in ("old", old), ("new", new):
            for place in range(count):
                await stage.add(f"{version}{place}", version=version, place=place)
        await set_share(stage, share)
        yield stage


async def set_share(stage, share):
    stage.table = replace(stage.table, canary=Split("new", share))
    stage.list(*(member.id for member in stage.table.members))
    await trio.sleep(0.01)


async def second_handle(stage):
    return stage.handle((await stage.network.add_host("other")).endpoint)


async def owners(handle, count=100):
    await trio.sleep(0.01)
    return [await runtime.with_key(handle, f"key {number}").work() for number in range(count)]


def count_new(names):
    return Counter(name[:3] for name in names)["new"]


@pytest.mark.parametrize(("old", "new", "share"), [(1, 1, 0.1), (4, 1, 0.5), (1, 3, 0.05), (2, 2, 1.0)])
async def test_a_canary_gets_its_share_whatever_the_numbers_of_replicas(autojump_clock, old, new, share):
    async with open_canary(old, new, share, max_ongoing=2, max_queued=200) as stage:
        handle = stage.handle()
        queued_from_the_start = await gather(*[partial(handle.work, "", 1)] * 100)
        one_by_one = [await handle.work() for _ in range(100)]
        overloaded = await gather(*[partial(handle.work, "", 1)] * 100, spacing=0.01)
        for names in queued_from_the_start, one_by_one, overloaded:
            assert count_new(names) == pytest.approx(100 * share, abs=2)


async def test_a_request_that_a_full_replica_refuses_keeps_its_version(autojump_clock):
    async with open_canary(1, 1, 0.5, max_ongoing=1) as stage:
        handles = [stage.handle(), await second_handle(stage)]
        stage.network.delay(0.001, "new0", "here")
        stage.network.delay(0.0013, "new0", "other")
        names = await gather(*(partial(handle.work, "", 0.1) for _ in range(50) for handle in handles))
        assert stage.running_actors["new0"].mailbox.arrivals > count_new(names)
        assert count_new(names) == pytest.approx(50, abs=3)


async def test_a_full_canary_holds_up_no_request_for_the_other_version(autojump_clock):
    async with open_canary(1, 1, 0.5, max_ongoing=1) as stage:
        handle = await stage.warm_handle()
        stage.network.delay(0.2, "new0", "here")
        await gather(*[handle.work] * 20)
        assert count_new(name for name, _ in stage.starts[:9]) == 0


async def test_a_key_has_one_version_in_every_router_and_never_goes_back(autojump_clock):
    async with open_canary(3, 1, 0.2) as stage:
        handle, other = stage.handle(), await second_handle(stage)
        before = await owners(handle)
        assert before == await owners(other)
        assert 10 <= count_new(before) <= 30
        await set_share(stage, 0.6)
        after = await owners(handle)
        assert {new for old, new in zip(before, after, strict=True) if old != new} == {"new0"}
        assert 45 <= count_new(after) <= 75


@pytest.mark.parametrize(("dead", "alive"), [("old0", "new0"), ("new0", "old0")])
async def test_a_version_with_no_replica_leaves_its_requests_to_the_other(autojump_clock, dead, alive):
    async with open_canary(1, 1, 0.5) as stage:
        handle = await stage.warm_handle()
        before = await owners(handle, 20)
        stage.kill(dead)
        await trio.sleep(3)
        assert {*await owners(handle, 20), *await gather(*[handle.work] * 20)} == {alive}
        await stage.add("again", version=dead[:3], place=0)
        assert await owners(handle, 20) == [name.replace(dead, "again") for name in before]


async def test_a_replacement_takes_the_dead_replicas_keys_and_no_others(autojump_clock):
    async with open_canary(3, 0, 0) as stage:
        handle = stage.handle()
        before = await owners(handle)
        stage.list("old0", "old2")
        between = await owners(handle)
        assert {old for old, new in zip(before, between, strict=True) if old != new} == {"old1"}
        await stage.add("again", version="old", place=1)
        assert await owners(handle) == [name.replace("old1", "again") for name in before]


async def test_in_a_rollout_each_key_moves_once(autojump_clock):
    async with open_stage("") as stage:
        for place in range(3):
            await stage.add(f"old{place}", version="old", place=place)
        handle = stage.handle()
        first = earlier = await owners(handle)
        for count, place in enumerate([2, 0, 1], 1):
            stage.table = replace(stage.table, canary=Split("new", count / (3 + count), by_place=True))
            await stage.add(f"new{place}", version="new", place=place)
            now = await owners(handle)
            assert {(old, new) for old, new in zip(earlier, now, strict=True) if old != new} <= {
                (f"old{each}", f"new{each}") for each in range(3)
            }
            assert 0 < count_new(earlier := now) < 100
        stage.list("old1", "new2", "new0", "new1")
        assert [name[3] for name in await owners(handle)] == [name[3] for name in first]
