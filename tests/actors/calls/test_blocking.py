import pytest

import actors
from tests.actors.calls.cast import ManyThreads, Threaded


async def test_blocking_methods_share_one_thread_off_the_loop(spawn):
    threaded = await spawn(Threaded)
    loop, called_on_self = await threaded.threads()
    assert {await threaded.thread() for _ in range(5)} == {called_on_self} != {loop}


async def test_blocking_method_reaches_another_by_way_of_the_loop(spawn):
    threaded = await spawn(Threaded)
    assert await threaded.thread_by_way_of_the_loop() != await threaded.thread()


async def test_error_on_the_thread_reaches_the_caller(spawn):
    threaded = await spawn(Threaded)
    with pytest.raises(ZeroDivisionError):
        await threaded.divide(0)
    assert await threaded.divide(2) == 0.5


async def test_trios_limit_of_forty_threads_does_not_apply(spawn, probe, begin):
    threaded = await spawn(ManyThreads)
    for _ in range(44):
        await actors.tell(threaded.hold_thread, "thread")
    await probe.wait_for("thread started", 44)
    await probe.note("release thread")
    assert await threaded.hold_thread("thread") == "thread"


@pytest.mark.parametrize("cls", [Threaded, ManyThreads])
async def test_thread_can_poll_for_cancellation(spawn, probe, begin, cls):
    threaded = await spawn(cls)
    call = await begin(threaded.spin)
    await probe.wait_for("spinning")
    await call.cancel()
    await actors.stop(threaded)
    assert await probe.notes() == ["spinning", "torn down"]


async def test_cancelled_thread_keeps_its_turn(spawn, probe, begin):
    threaded = await spawn(Threaded)
    call = await begin(threaded.spin)
    await probe.wait_for("spinning")
    await call.cancel()
    assert await threaded.kept() == ["stopped spinning"]


async def test_blocking_generator_runs_and_closes_on_the_thread(spawn, probe):
    threaded = await spawn(Threaded)
    thread = await threaded.thread()
    async with threaded.thread_stream() as threads:
        assert [await anext(threads), await anext(threads)] == [thread, thread]
    await probe.wait_for(("closed on", thread))
    async with threaded.count(3) as numbers:
        assert [number async for number in numbers] == [0, 1, 2]


@pytest.mark.parametrize("method", ["batch_outside", "batch_inside"])
async def test_blocking_and_batched_stack_in_either_order(spawn, begin, method):
    call = getattr(await spawn(Threaded), method)
    first = await begin(call, 1)
    assert await call(2) == await first.result() == [1, 2]


async def test_exit_from_a_thread(spawn):
    threaded = await spawn(Threaded, restart="temporary")
    await threaded.leave_from_thread()
    assert await actors.wait_dead(threaded) == actors.Stopped("itself")
