"""A replica that holds many keys. The benchmarks measure its pauses."""

import gc
import weakref

import pytest
import trio

import actors
from actors import wire
from runtime import with_key
from runtime.worker.keyed._garbage import MANY_KEYS, pace_full_collections
from tests.runtime.scripted import scripted
from tests.runtime.worker.keyed.cast import Room, noted


class Cycle:
    def __init__(self):
        self.itself = self


@scripted
async def test_every_key_that_moves_ends_its_lifespan_once(stage, cluster):
    keys = [str(number) for number in range(600)]

    async def say_to_each(rooms):
        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(with_key(rooms, key).say, "hi")

    await say_to_each(await cluster.deploy(Room, name="rooms"))
    await say_to_each(await cluster.deploy(Room, name="rooms", replicas=2))
    assert len(noted("down")) == len(noted("up")) - len(keys) > 256
    await cluster.undeploy("rooms")
    assert len(noted("down")) == len(noted("up"))
    assert sorted(key for key, lines in noted("down") if lines == 2) == sorted(keys)


@pytest.mark.skipif(not gc.get_threshold()[2], reason="this Python collects old objects a few at a time")
async def test_old_garbage_is_collected_only_once_the_memory_for_each_key_has_doubled(autojump_clock):
    keys, changes, thresholds = [], wire.ChangeNotifier(), gc.get_threshold()
    cycle = Cycle()
    gc.collect()
    async with actors.open_background() as nursery:
        nursery.start_soon(pace_full_collections, keys.__len__, changes)
        await trio.sleep(1)
        keys += [[Cycle() for _ in range(4)] for _ in range(MANY_KEYS)]
        changes.notify()
        await trio.sleep(1)
        garbage = weakref.ref(cycle)
        del cycle

        keys += [[Cycle() for _ in range(4)] for _ in range(3 * MANY_KEYS)]
        await trio.sleep(5)
        assert garbage() is not None

        for each in keys:
            each += [Cycle() for _ in range(12)]
        await trio.sleep(5)
        assert garbage() is None

        keys.clear()
        await trio.sleep(5)
        assert gc.get_threshold() == thresholds
