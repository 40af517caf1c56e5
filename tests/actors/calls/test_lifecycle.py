import os

import pytest

import actors
from tests.actors.calls.cast import Impatient, StartsSlowly, Subject


async def test_info(spawn, backend, clock):
    subject, other = await spawn(), await spawn()
    info = await actors.info(subject)
    assert info.id != (await actors.info(other)).id
    assert (info.pid == os.getpid()) == (backend != "process")
    assert (info.node is None) == (backend in ("local", "asyncio"))


async def test_ref_outlives_a_restart_and_state_does_not(spawn, clock):
    subject, holder = await spawn(Subject, 10), await spawn()
    assert await holder.relay([subject], "add") == 11
    before = await actors.info(subject)
    assert await actors.kill(subject) == actors.Killed()
    assert await holder.relay([subject], "add") == 11
    assert await subject.add() == 12
    after = await actors.info(subject)
    assert (after.id, after.incarnation) == (before.id, before.incarnation + 1)


async def test_tell_after_a_kill_reaches_the_next_incarnation(spawn, clock):
    subject = await spawn()
    await subject.add()
    await actors.kill(subject)
    await actors.tell(subject.keep, 1)
    assert await subject.kept() == [1]


async def test_kill_fails_the_running_call_and_sends_queued_ones_on(spawn, probe, begin, clock):
    subject = await spawn()
    running = await begin(subject.hold)
    await probe.wait_for("call started")
    queued = await begin(subject.add)
    await actors.kill(subject)
    with pytest.raises(actors.ActorDied, match="may have run") as caught:
        await running.result()
    assert (caught.value.may_have_run, caught.value.cause) == (True, actors.Killed())
    assert "Subject" in caught.value.actor
    assert await queued.result() == 1
    notes = await probe.notes()
    assert (notes.count("call started"), notes.count("torn down")) == (1, 0)


async def test_queued_call_to_an_actor_that_stays_dead_did_not_run(spawn, probe, begin, clock):
    subject = await spawn(restart="temporary")
    await actors.tell(subject.hold)
    await probe.wait_for("call started")
    queued = await begin(subject.add)
    await actors.kill(subject)
    for call in queued.result, subject.add, lambda: actors.tell(subject.add), lambda: actors.info(subject):
        with pytest.raises(actors.ActorDied, match="did not run") as caught:
            await call()
        assert (caught.value.may_have_run, caught.value.cause) == (False, actors.Killed())


async def test_idempotent_call_is_sent_again(spawn, probe, begin, clock):
    subject = await spawn()
    call = await begin(subject.hold_idempotent)
    await probe.wait_for("call started")
    await actors.kill(subject)
    await probe.wait_for("call started", 2)
    await probe.note("release call")
    assert await call.result() == "call"


async def test_idempotent_call_remembers_that_it_may_have_run(spawn, probe, begin, clock):
    subject = await spawn(restart="temporary")
    call = await begin(subject.hold_idempotent)
    await probe.wait_for("call started")
    await actors.kill(subject)
    with pytest.raises(actors.ActorDied) as caught:
        await call.result()
    assert caught.value.may_have_run


@pytest.mark.parametrize(("method", "runs"), [("crash", 1), ("crash_idempotent", 3)])
async def test_call_that_always_kills_its_actor_has_a_budget(spawn, probe, clock, method, runs):
    subject = await spawn()
    with pytest.raises(actors.ActorDied) as caught:
        await getattr(subject, method)()
    cause = caught.value.cause
    assert (caught.value.may_have_run, cause.type_name, cause.message) == (True, "ValueError", "on purpose")
    assert await subject.add() == 1
    assert (await probe.notes()).count("crashing") == runs


async def test_call_waits_for_a_restart(spawn, probe, begin, clock):
    await probe.note("may start")
    subject = await spawn(StartsSlowly)
    await actors.kill(subject)
    call = await begin(subject.add)
    await probe.wait_for("starting", 2)
    assert not call.done
    await probe.note("may start")
    assert await call.result() == 1


async def test_kill_meant_for_an_old_incarnation_is_ignored(spawn, clock):
    subject = await spawn()
    old = (await actors.info(subject)).incarnation
    await actors.kill(subject)
    await subject.add()
    assert await actors.kill(subject, old) == actors.Killed()
    assert await subject.add() == 2


@pytest.mark.parametrize("method", ["refuse", "fail_in_background"])
async def test_error_in_a_tell_or_a_background_task_crashes_the_actor(spawn, clock, method):
    subject = await spawn()
    incarnation = (await actors.info(subject)).incarnation
    await subject.add()
    await actors.tell(getattr(subject, method))
    cause = await actors.wait_dead(subject, incarnation)
    assert (type(cause), cause.type_name) == (actors.Crashed, "Refused")
    assert "in refuse" in cause.traceback
    assert await subject.add() == 1


async def test_wait_dead_waits(spawn, begin, clock):
    subject = await spawn(restart="temporary")
    waiting = await begin(actors.wait_dead, subject)
    await subject.add()
    assert not waiting.done
    await actors.kill(subject)
    assert await waiting.result() == await actors.wait_dead(subject) == actors.Killed()


async def test_stop_is_graceful_and_final(spawn, probe, begin, clock):
    subject = await spawn(restart="permanent")
    running = await begin(subject.hold)
    await probe.wait_for("call started")
    queued = await begin(subject.add)
    stopping = await begin(actors.stop, subject)
    with pytest.raises(actors.ActorDied) as caught:
        await queued.result()
    assert (caught.value.may_have_run, caught.value.cause) == (False, actors.Stopped())
    assert not stopping.done
    await probe.note("release call")
    assert await running.result() == "call"
    await stopping.result()
    assert (await probe.notes())[-2:] == ["call finished", "torn down"]
    with pytest.raises(actors.ActorDied):
        await subject.add()
    await actors.stop(subject)
    assert await actors.kill(subject) == actors.Stopped()


async def test_tells_sent_before_a_stop_still_run(spawn, probe, clock):
    subject = await spawn()
    for number in range(20):
        await actors.tell(subject.relay, [probe], "note", number)
    await actors.stop(subject)
    assert await probe.notes() == [*range(20), "torn down"]


async def test_stop_cancels_after_the_grace(spawn, probe, begin, clock):
    subject = await spawn(Impatient)
    running = await begin(subject.hold)
    await probe.wait_for("call started")
    await actors.stop(subject)
    with pytest.raises(actors.ActorDied) as caught:
        await running.result()
    assert caught.value.may_have_run
    assert "torn down" not in await probe.notes()


async def test_stopping_oneself_only_asks(spawn, probe, clock):
    subject = await spawn()
    assert await subject.stop_myself() == "asked"
    assert await actors.wait_dead(subject) == actors.Stopped()
    assert await probe.notes() == ["torn down"]


async def test_exit_ends_the_actor_normally(spawn, probe, clock):
    subject = await spawn(restart="transient")
    assert await subject.leave() == "leaving"
    assert await actors.wait_dead(subject) == actors.Stopped("itself")
    assert await probe.notes() == ["torn down"]
    with pytest.raises(actors.ActorDied):
        await subject.add()
