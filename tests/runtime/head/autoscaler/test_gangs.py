"""What the autoscaler launches for gangs."""

import pytest
import trio

from runtime.autoscaler.providers import NodeType
from runtime.model._gangs import gang_of
from runtime.model._needs import Needs
from runtime.services._scheduling import PlacementRequest, Refusal
from tests.runtime.head.autoscaler.test_autoscaler import CLIENT, World

ONE, GPU = {"CPU": 1}, {"CPU": 1, "GPU": 1}
SMALL = NodeType("small", {"CPU": 2}, max=3)
LARGE = NodeType("large", {"CPU": 8}, max=1)
WITH_GPUS = NodeType("gpu", {"CPU": 4, "GPU": 2}, max=2)


@pytest.fixture
async def world(autojump_clock, nursery):
    return World(nursery)


def ask_for_gang(world, slots, placement="spread", key="gang"):
    async def reserve():
        request = PlacementRequest("Gang", Needs(), console=CLIENT)
        world.answers[key] = await world.scheduler.reserve_gang(key, request, gang_of(slots, {}, placement))

    world.work.start_soon(reserve)


def launched(world):
    return sorted(key.partition("-")[0] for key in world.launches)


@pytest.mark.parametrize(
    ("slots", "placement", "expected"),
    [
        ([ONE] * 5, "spread", ["small"] * 2),
        ([ONE] * 3, "separate", ["small"] * 2),
        ([ONE] * 3, "together", ["large"]),
        ([ONE] * 11, "pack", ["large", "small"]),
        ([GPU] * 3, "spread", ["gpu"] * 2),
        ([GPU, ONE, ONE, ONE], "pack", ["gpu"]),
        ([ONE] * 6, "separate", ["gpu", "large", "small", "small", "small"]),
    ],
)
async def test_it_launches_what_the_gang_lacks(autojump_clock, world, slots, placement, expected):
    async with world.open_head(SMALL, LARGE, WITH_GPUS, own=ONE):
        ask_for_gang(world, slots, placement)
        assert await world.verdicts_after(1) == ["launching"]
        assert await world.verdicts_after(10) == []
        assert (launched(world), len(world.answers["gang"])) == (expected, len(slots))


async def test_nodes_with_slots_are_not_idle(autojump_clock, world):
    async with world.open_head(SMALL, idle_timeout=5):
        ask_for_gang(world, [ONE] * 4)
        await trio.sleep(60)
        assert (len(world.launches), world.terminations) == (2, [])
        await world.release_all()
        await trio.sleep(10)
        assert len(world.terminations) == 2


async def test_a_node_that_joins_early_is_kept_for_the_rest(autojump_clock, world):
    async with world.open_head(SMALL, idle_timeout=5):
        world.ask(CPU=2)
        await trio.sleep(10)
        await world.release_all()
        world.boot_seconds = 60
        ask_for_gang(world, [ONE] * 4)
        await trio.sleep(70)
        assert (len(world.launches), world.terminations, len(world.answers["gang"])) == (2, [], 4)


@pytest.mark.parametrize(("slots", "options"), [(7, {}), (5, {"max_nodes": 2})])
async def test_a_gang_beyond_the_maximums_is_refused(autojump_clock, world, slots, options):
    async with world.open_head(SMALL, **options):
        ask_for_gang(world, [ONE] * slots)
        await trio.sleep(2)
        assert isinstance(world.answers["gang"], Refusal)
        assert "up to 3 of type 'small' with 2 CPU" in world.answers["gang"].reason
        assert world.launches == []


async def test_nothing_is_launched_for_part_of_a_gang(autojump_clock, world):
    async with world.open_head(SMALL):
        ask_for_gang(world, [ONE] * 4, key="first")
        await trio.sleep(10)
        ask_for_gang(world, [ONE] * 4)
        assert await world.verdicts_after(10) == ["capped"]
        await world.scheduler.release("first")
        assert await world.verdicts_after(1) == []
        assert len(world.launches) == 2


async def test_gangs_and_other_work_do_not_count_on_the_same_room(autojump_clock, world):
    async with world.open_head(SMALL):
        ask_for_gang(world, [ONE] * 3)
        world.ask(3, CPU=1)
        await trio.sleep(2)
        assert len(world.launches) == 3


async def test_a_gang_that_needs_a_new_node_and_the_room_of_tasks_gets_its_node(autojump_clock, world):
    async with world.open_head(NodeType("small", {"CPU": 2}, max=1), own={"CPU": 2}):
        await world.scheduler.reserve("task", PlacementRequest("f", Needs(ONE)), is_lease=True)
        ask_for_gang(world, [ONE] * 4)
        await trio.sleep(10)
        await world.scheduler.release("task")
        await trio.sleep(0.1)
        assert len(world.answers["gang"]) == 4


async def test_a_failing_provider_is_the_verdict(autojump_clock, world):
    world.broken_types.add("small")
    async with world.open_head(SMALL):
        ask_for_gang(world, [ONE] * 4)
        assert await world.verdicts_after(3) == ["provider_failing"]
