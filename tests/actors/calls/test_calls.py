import threading
from functools import partial

import pytest
import trio

import actors
from tests.actors.calls.cast import FailsToStart, Point, Producer, Refused, StartsSlowly, Subject


async def test_calls_share_the_actors_state(spawn, clock):
    subject = await spawn(Subject, 10)
    assert [await subject.add(), await subject.add(2), await subject.add(by=3)] == [11, 13, 16]


async def test_partial_passes_constructor_keywords(spawn, clock):
    subject = await spawn(partial(Subject, start=5))
    assert await subject.add(0) == 5


async def test_spawn_returns_once_lifespan_has_yielded(spawn, probe, begin, clock):
    spawning = await begin(spawn, StartsSlowly)
    await probe.wait_for("starting")
    assert not spawning.done
    await probe.note("may start")
    assert await (await spawning.result()).add() == 1


async def test_failed_first_start(spawn, clock):
    with pytest.raises(actors.SpawnFailed, match="no luck"):
        await spawn(FailsToStart)


async def test_values_keep_their_types(spawn, clock):
    subject = await spawn()
    assert await subject.shift([Point(1, 2)], by=3) == [Point(4, 2)]
    value = {(1, 2): {frozenset({3})}, 4: [2**80, b"\xff", None, Point(0, 0)]}
    assert await subject.echo(value) == value


async def test_arguments_and_results_are_copied(spawn, clock):
    subject = await spawn()
    sent = [1]
    await actors.tell(subject.keep, sent)
    sent.append("after sending")
    (await subject.kept()).append("after receiving")
    assert await subject.kept() == [[1]]


async def test_large_payloads_keep_their_place_in_line(spawn, clock):
    subject = await spawn()
    large = bytes(range(256)) * 8193
    await actors.tell(subject.keep, large)
    await actors.tell(subject.keep, "small")
    assert await subject.kept() == [large, "small"]


async def test_handler_error_reaches_its_caller_and_the_actor_lives(spawn, clock):
    subject = await spawn()
    await subject.add()
    with pytest.raises(Refused, match="no") as caught:
        await subject.refuse()
    error = caught.value
    assert isinstance(error, actors.RemoteError)
    assert (error.type_name, error.code, error.args) == ("Refused", 7, ("no",))
    assert "in refuse" in error.remote_traceback
    assert await subject.add() == 2


async def test_error_keeps_its_class_over_several_hops(spawn, clock):
    first, second, third = await spawn(), await spawn(), await spawn()
    with pytest.raises(Refused) as caught:
        await first.relay([second, third], "refuse")
    assert caught.value.code == 7


async def test_group_of_one_is_unwrapped(spawn, clock):
    with pytest.raises(Refused):
        await (await spawn()).fail_in_nursery()


@pytest.mark.parametrize(("method", "cls"), [("fail_twice", ExceptionGroup), ("time_out", trio.TooSlowError)])
async def test_groups_and_trios_exceptions_keep_their_class(spawn, clock, method, cls):
    with pytest.raises(actors.RemoteError) as caught:
        await getattr(await spawn(), method)()
    assert isinstance(caught.value, cls)
    assert caught.value.type_name == cls.__name__


async def test_dependencys_death_is_not_taken_for_the_callees(spawn, clock):
    subject, dependency = await spawn(), await spawn()
    await actors.stop(dependency)
    with pytest.raises(actors.RemoteError) as caught:
        await subject.relay([dependency], "add")
    assert type(caught.value) is actors.RemoteError
    assert isinstance(caught.value.__cause__, actors.ActorDied)
    assert await subject.add() == 1


async def test_values_that_do_not_fit_fail_only_their_call(spawn, clock):
    subject = await spawn()
    for call, path in [
        (partial(subject.add, "1"), "by"),
        (partial(actors.tell, subject.add, None), "by"),
        (partial(subject.shift, [Point(1, "2")], by=1), "points[0].y"),
        (partial(subject.echo, threading.Lock()), "value"),
        (subject.lie, "return"),
        (subject.make_lock, "return"),
    ]:
        with pytest.raises(actors.EncodingError) as caught:
            await call()
        assert caught.value.path == path
    with pytest.raises(TypeError, match="too many"):
        await subject.add(1, 2)
    assert await subject.add() == 1


async def test_ref_exposes_messages_only(spawn, clock):
    subject = await spawn(Producer)
    for name, advice in {
        "ad": "did you mean 'add'",
        "limit": "no attributes",
        "total": "no attributes",
        "plain": "@actors.blocking",
        "undecorated": "@actors.stream",
        "_private": "private",
        "lifespan": "reserved",
        "check_health": "reserved",
    }.items():
        with pytest.raises(actors.UnknownMethod, match=advice):
            getattr(subject, name)
    with pytest.raises(AttributeError, match="no attributes"):
        subject.total = 1
    assert "add" in dir(subject)


async def test_callee_refuses_a_method_that_only_the_caller_believes_in(spawn, clock):
    subject = await spawn()
    mistaken = actors.wire.make_ref(Producer, actors.wire.target_of(subject))
    with pytest.raises(actors.UnknownMethod, match="sum_own_stream"):
        await mistaken.sum_own_stream()
    assert await subject.add() == 1


async def test_refs_travel_in_messages(spawn, probe, clock):
    subject, other = await spawn(), await spawn()
    assert await subject.me() == subject != other
    assert await subject.echo({other: [probe]}) == {other: [probe]}
    assert await (await subject.echo(other)).add(4) == 4
    assert await subject.relay([other], "add") == 5


async def test_ref_to_the_wrong_class_is_refused(spawn, probe, clock):
    with pytest.raises(actors.EncodingError, match="expected a ref to Subject"):
        await (await spawn()).relay_later(probe)
