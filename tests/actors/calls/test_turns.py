import pytest
import trio

import actors
from tests.actors.calls.cast import CallsItselfAtStart, Cramped, Pair, TellsItselfAtStart


async def test_one_call_runs_at_a_time(spawn, probe, begin, clock):
    subject = await spawn()
    await actors.tell(subject.hold, "first")
    second = await begin(subject.hold, "second")
    await probe.wait_for("first started")
    await probe.note("release second")
    await probe.note("release first")
    await second.result()
    notes = await probe.notes()
    assert notes.index("first finished") < notes.index("second started")


async def test_concurrency_calls_run_at_once(spawn, probe, clock):
    pair = await spawn(Pair)
    for name in "abc":
        await actors.tell(pair.hold, name)
    await probe.wait_for("a started")
    await probe.wait_for("b started")
    await probe.note("release b")
    await probe.wait_for("c started")
    notes = await probe.notes()
    assert notes.index("b finished") < notes.index("c started")
    await probe.note("release a")
    await probe.note("release c")


async def test_tells_and_calls_start_in_the_order_sent(spawn, clock):
    subject = await spawn(Cramped)
    for number in range(60):
        await (subject.keep(number) if number % 7 == 0 else actors.tell(subject.keep, number))
    assert await subject.kept() == list(range(60))


async def test_full_mailbox_makes_senders_wait(spawn, probe, begin, clock):
    subject = await spawn(Cramped)
    await actors.tell(subject.hold)
    await actors.tell(subject.keep, 1)
    await actors.tell(subject.keep, 2)
    given_up = await begin(actors.tell, subject.keep, "never sent")
    waiting = await begin(actors.tell, subject.keep, 3)
    await probe.wait_for("call started")
    assert not waiting.done
    await given_up.cancel()
    await probe.note("release call")
    await waiting.result()
    assert await subject.kept() == [1, 2, 3]


async def test_sender_waiting_for_room_goes_to_the_next_incarnation(spawn, probe, begin, clock):
    subject = await spawn(Cramped)
    for _ in range(3):
        await actors.tell(subject.hold)
    waiting = await begin(subject.add)
    await actors.kill(subject)
    assert await waiting.result() == 1


async def test_telling_oneself(spawn, clock):
    subject = await spawn(Cramped)
    await subject.tell_myself(2)
    assert await subject.kept() == [0, 1]


async def test_telling_oneself_into_a_full_mailbox(spawn, clock):
    subject = await spawn(Cramped)
    with pytest.raises(actors.RemoteError, match="Overloaded"):
        await subject.tell_myself(10)
    assert len(await subject.kept()) < 10


async def test_tell_to_oneself_while_starting_runs_after_the_start(spawn, clock):
    assert await (await spawn(TellsItselfAtStart)).kept() == ["set up", "told"]


async def test_calling_oneself_is_a_cycle(spawn, clock):
    subject = await spawn()
    with pytest.raises(actors.RemoteError, match="Subject.relay -> Subject.add") as caught:
        await subject.relay([subject], "add")
    assert isinstance(caught.value.__cause__, actors.CallCycle)
    assert await subject.add() == 1


async def test_cycle_through_another_actor_names_the_chain(spawn, clock):
    first, second = await spawn(), await spawn(Cramped)
    with pytest.raises(actors.RemoteError, match="Subject.relay -> Cramped.relay -> Subject.add"):
        await first.relay([second, first], "add")


async def test_cycle_through_a_handlers_own_task(spawn, clock):
    subject = await spawn()
    with pytest.raises(actors.RemoteError, match="CallCycle"):
        await subject.relay_from_task(subject)


async def test_cycle_needs_every_turn(spawn, clock):
    pair = await spawn(Pair)
    assert await pair.relay([pair], "add") == 1
    with pytest.raises(actors.RemoteError, match="CallCycle"):
        await pair.relay([pair, pair], "add")


async def test_background_task_is_no_part_of_its_starters_chain(spawn, probe, clock):
    subject = await spawn()
    await subject.relay_later(subject)
    await probe.wait_for("added up to 1")
    assert await subject.add() == 2


async def test_calling_oneself_while_starting_is_a_cycle(spawn, clock):
    with pytest.raises(actors.SpawnFailed, match="CallCycle.*starting"):
        await spawn(CallsItselfAtStart)


async def test_context_variables_do_not_leak_between_calls(spawn, probe, begin, clock):
    subject = await spawn()
    await actors.tell(subject.hold)
    calls = [await begin(subject.swap_variable, value) for value in "ab"]
    await probe.note("release call")
    assert [await call.result() for call in calls] == ["unset", "unset"]


async def test_cancelling_a_call_cancels_its_handler(spawn, probe, begin, clock):
    subject = await spawn()
    await subject.add()
    call = await begin(subject.hold)
    await probe.wait_for("call started")
    await call.cancel()
    await probe.wait_for("call cancelled")
    assert await subject.add() == 2


async def test_call_in_a_cancelled_scope_is_never_sent(spawn, clock):
    subject = await spawn()
    with trio.move_on_after(0):
        await subject.add()
    with trio.move_on_after(0):
        await actors.tell(subject.add)
    assert await subject.add(0) == 0


async def test_cancelled_call_is_dropped_from_the_queue(spawn, probe, begin, clock):
    subject = await spawn()
    await actors.tell(subject.hold)
    await probe.wait_for("call started")
    await (await begin(subject.add)).cancel()
    await probe.note("release call")
    assert await subject.add(0) == 0


async def test_cancellation_flows_down_through_two_actors(spawn, probe, begin, clock):
    first, second, third = await spawn(), await spawn(), await spawn()
    call = await begin(first.relay, [second, third], "hold")
    await probe.wait_for("call started")
    await call.cancel()
    await probe.wait_for("call cancelled")
    assert await first.relay([second, third], "add") == 1


async def test_clean_up_keeps_the_turn_but_not_the_caller(spawn, probe, begin, clock):
    subject = await spawn()
    call = await begin(subject.clean_up_slowly)
    await probe.wait_for("call started")
    await call.cancel()
    await probe.wait_for("clean-up started")
    await probe.note("release next")
    following = await begin(subject.hold, "next")
    await probe.note("release clean-up")
    await following.result()
    notes = await probe.notes()
    assert notes.index("clean-up finished") < notes.index("next started")


async def test_shielded_handler_finishes(spawn, probe, begin, clock):
    subject = await spawn()
    call = await begin(subject.hold_shielded)
    await probe.wait_for("call started")
    await call.cancel()
    await probe.note("release call")
    await subject.add()
    assert await probe.notes() == ["call started", "release call", "call finished"]


async def test_error_with_no_caller_left_is_counted(spawn, probe, begin, clock):
    subject = await spawn()
    before = await subject.unclaimed()
    call = await begin(subject.fail_late)
    await probe.wait_for("call started")
    await call.cancel()
    await probe.note("release call")
    assert await subject.unclaimed() == before + 1
