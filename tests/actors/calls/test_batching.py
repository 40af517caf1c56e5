import pytest

import actors
from tests.actors.calls.cast import Batcher


@pytest.fixture
async def batcher(spawn):
    batcher = await spawn(Batcher)
    await batcher.add(0)  # Once it has been located, calls leave in the order that they begin.
    return batcher


async def test_full_batch_starts_at_once_and_each_caller_gets_its_own(batcher, begin, clock):
    calls = [await begin(batcher.in_threes, number) for number in range(6)]
    assert [await call.result() for call in calls] == [(number, 3) for number in range(6)]


async def test_partial_batch_starts_after_max_wait(batcher, clock):
    assert await batcher.soon(1) == 1
    assert await batcher.kept() == [[1]]


async def test_batch_fills_while_it_waits_for_a_turn(batcher, probe, begin, clock):
    await actors.tell(batcher.hold)
    calls = [await begin(batcher.soon, number) for number in range(4)]
    await probe.note("release call")
    assert [await call.result() for call in calls] == [0, 1, 2, 3]
    assert await batcher.kept() == [[0, 1, 2], [3]]


async def test_returned_exception_fails_only_its_caller(batcher, begin, clock):
    good = await begin(batcher.judge, "good")
    with pytest.raises(ValueError, match="bad"):
        await batcher.judge("bad")
    assert await good.result() == "good"


@pytest.mark.parametrize(("item", "message"), [("raise", "KeyError"), ("omit", "1 results for a batch of 2")])
async def test_raised_exception_or_wrong_length_fails_all(batcher, begin, clock, item, message):
    for call in [await begin(batcher.judge, "good"), await begin(batcher.judge, item)]:
        with pytest.raises(actors.RemoteError, match=message):
            await call.result()
    assert await batcher.add() == 1


async def test_each_item_is_checked_alone(batcher, clock):
    with pytest.raises(actors.EncodingError, match="expected int"):
        await batcher.soon([1])


async def test_batch_is_one_turn(batcher, probe, begin, clock):
    await actors.tell(batcher.held, 1)
    await actors.tell(batcher.held, 2)
    await probe.wait_for("batch started")
    call = await begin(batcher.relay, [probe], "note", "other call")
    await probe.note("release batch")
    await call.result()
    assert (await probe.notes())[-2:] == ["batch finished", "other call"]


async def test_batch_runs_on_for_its_last_caller(batcher, probe, begin, clock):
    leaving, staying = await begin(batcher.held, 1), await begin(batcher.held, 2)
    await probe.wait_for("batch started")
    await leaving.cancel()
    await probe.note("release batch")
    assert await staying.result() == 2


async def test_batch_is_cancelled_when_all_its_callers_have_gone(batcher, probe, begin, clock):
    calls = [await begin(batcher.held, 1), await begin(batcher.held, 2)]
    await probe.wait_for("batch started")
    for call in calls:
        await call.cancel()
    await probe.wait_for("batch cancelled")
    assert await batcher.add() == 1


async def test_cancelled_caller_leaves_a_batch_that_has_not_started(batcher, begin, clock):
    staying = await begin(batcher.in_threes, 0)
    await (await begin(batcher.in_threes, 1)).cancel()
    calls = [staying, await begin(batcher.in_threes, 2), await begin(batcher.in_threes, 3)]
    assert [await call.result() for call in calls] == [(0, 3), (2, 3), (3, 3)]


async def test_nothing_overtakes_a_batched_tell(batcher, clock):
    await actors.tell(batcher.patiently, 1)
    await actors.tell(batcher.patiently, 2)
    await actors.tell(batcher.keep, "between")
    await actors.tell(batcher.patiently, 3)
    assert await batcher.kept() == [[1, 2], "between", [3]]


async def test_stop_runs_batched_tells_without_waiting(batcher, probe, clock):
    await actors.tell(batcher.patiently, 1)
    await actors.stop(batcher)
    assert await probe.notes() == [[1], "torn down"]


async def test_exception_returned_for_a_tell_crashes_the_actor_after_the_replies(batcher, clock):
    incarnation = (await actors.info(batcher)).incarnation
    await actors.tell(batcher.judge, "bad")
    assert await batcher.judge("good") == "good"
    assert (await actors.wait_dead(batcher, incarnation)).type_name == "ValueError"


async def test_with_one_turn_a_call_on_self_is_a_batch_of_one(batcher, clock):
    assert await batcher.own_batch() == (5, 1)
