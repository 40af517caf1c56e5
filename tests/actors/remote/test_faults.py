"""Links over the in-memory network, as it cuts, partitions and kills."""

import random
import signal

import pytest
import trio

import actors
from actors._remote.link import Link
from actors.testing import Limits
from actors.wire import Service, open_endpoint, use_actor_host
from tests.actors.calls.cast import Subject

LIMITS = Limits()
BOUND = LIMITS.unreachable_timeout + 2 * LIMITS.heartbeat_interval
SIGKILLED = actors.ProcessExited(signal=signal.SIGKILL)


@pytest.mark.parametrize("cut_after", [0.05, 0.15], ids=["request in flight", "reply in flight"])
async def test_call_runs_once_across_a_cut(network, host, far, begin, clock, cut_after):
    network.delay(0.1)
    call = await begin(far.add)
    await trio.sleep(cut_after)
    network.cut(host)
    assert await call.result() == 1
    assert await far.add(0) == 1


async def test_handler_runs_on_across_a_cut(network, host, far, probe, begin, clock):
    call = await begin(far.hold)
    await probe.wait_for("call started")
    network.cut(host)
    await probe.note("release call")
    assert await call.result() == "call"
    assert await probe.notes() == ["call started", "release call", "call finished"]


async def test_cancellation_survives_a_cut(network, host, far, probe, begin, clock):
    call = await begin(far.hold)
    await probe.wait_for("call started")
    network.delay(0.1)
    await call.cancel()
    await trio.sleep(0.05)
    network.cut(host)
    await probe.wait_for("call cancelled")
    assert await far.add() == 1


@pytest.mark.parametrize("seed", range(5))
async def test_random_cuts_lose_repeat_and_reorder_nothing(network, host, far, nursery, clock, seed):
    async def keep_cutting(rng):
        while True:
            await trio.sleep(rng.expovariate(10))
            network.cut(host)

    network.delay(0.01)
    nursery.start_soon(keep_cutting, random.Random(seed))
    async with far.count(200) as numbers:
        async for number in numbers:
            await actors.tell(far.keep, number)
            await trio.sleep(0.01)
    assert await far.kept() == list(range(200))


@pytest.mark.parametrize("seconds", [0.5, 4, 12])
async def test_short_partition_heals(network, host, far, begin, clock, seconds):
    network.partition(host)
    call = await begin(far.add)
    await trio.sleep(seconds)
    network.heal()
    assert await call.result() == 1


async def test_long_partition_ends_calls_at_both_ends(network, host, far, clock):
    async with far.endless() as items:
        await anext(items)
        network.partition(host)
        with trio.fail_after(BOUND), pytest.raises(actors.ActorUnreachable, match="15 s") as caught:
            await far.add()
        assert caught.value.may_have_run
    with trio.fail_after(BOUND), pytest.raises(actors.ActorUnreachable) as caught:
        await far.add()
    assert not caught.value.may_have_run
    assert not any(actor.mailbox.unanswered for actor in host.endpoint.actor_host.running_actors.values())
    network.heal()
    await far.add()
    assert (await actors.info(far)).incarnation == 1


async def test_connections_that_carry_nothing_count_as_none(far, clock, monkeypatch):
    async def write_nothing(self, websocket):
        await trio.sleep_forever()

    monkeypatch.setattr(Link, "_write", write_nothing)
    monkeypatch.setattr(Link, "_wake_writer", lambda self: None)
    with trio.fail_after(BOUND + LIMITS.silence_timeout), pytest.raises(actors.ActorUnreachable):
        await far.add()


async def test_deadline_covers_lookup_and_connecting(network, host, probe, clock):
    far = await host.spawn(Subject, probe)
    network.partition(host)
    began = trio.current_time()
    with trio.move_on_after(0.2):
        await far.add()
    assert trio.current_time() - began == pytest.approx(0.2)


async def test_idle_link_and_slow_handler_are_left_alone(far, probe, begin, clock):
    call = await begin(far.hold)
    await trio.sleep(60)
    await probe.note("release call")
    assert await call.result() == "call"


@pytest.mark.parametrize("delay", [0, 0.01, 0.3])
async def test_both_ends_dialling_at_once_leave_one_connection(network, probe, clock, delay):
    one, other = await network.add_host("one"), await network.add_host("other")
    refs = []
    for here, there in (one, other), (other, one):
        with use_actor_host(there.endpoint.actor_host):
            there.endpoint.publish("subject", await there.supervisor.spawn(Subject, probe))
        refs.append(here.endpoint.service(Subject, Service(there.endpoint.address, "subject")))
    network.delay(delay)
    async with trio.open_nursery() as nursery:
        for ref in refs:
            nursery.start_soon(ref.add)
    await trio.sleep(5)
    assert [await ref.add(0) for ref in refs] == [1, 1]
    streams = [ends for ends in network._fabric.streams.values() if set(ends) == {"one", "other"}]
    assert len(streams) == 2


async def test_being_dialled_opens_no_link_to_the_death_reporter(network, far, clock):
    await trio.sleep(5)
    assert {name for ends in network._fabric.streams.values() for name in ends} == {"here", "far"}


async def test_kill_proves_which_calls_never_started(network, host, far, probe, begin, clock):
    running = await begin(far.hold)
    queued = await begin(far.add)
    network.delay(0.1)
    in_flight = await begin(far.add)
    network.kill(host)
    for pending, may_have_run in (running, True), (queued, False), (in_flight, False):
        with trio.fail_after(2), pytest.raises(actors.ActorDied) as caught:
            await pending.result()
        assert (caught.value.may_have_run, caught.value.cause) == (may_have_run, SIGKILLED)
    assert await actors.wait_dead(far) == SIGKILLED
    assert await probe.notes() == ["call started"]


async def test_reply_that_died_with_the_process_comes_from_its_death_reporter(
    network, host, far, begin, clock
):
    network.delay(0.1)
    call = await begin(far.add)
    await trio.sleep(0.15)
    network.cut(host)
    network.kill(host)
    assert await call.result() == 1


async def test_tell_to_a_process_known_to_be_dead_raises(network, host, far, clock):
    network.kill(host)
    await trio.sleep(1)
    with pytest.raises(actors.ActorDied, match="did not run"):
        await actors.tell(far.add)


async def test_death_behind_a_partition_is_learnt_from_the_death_reporter(network, host, far, begin, clock):
    network.partition(host)
    call = await begin(far.add)
    network.kill(host)
    with trio.fail_after(LIMITS.silence_timeout + 3), pytest.raises(actors.ActorDied, match="did not run"):
        await call.result()


async def test_callers_death_cancels_its_calls(network, host, far, probe, begin, clock):
    other = await network.add_host("caller")
    await actors.tell((await other.spawn(Subject, probe)).relay, [far], "hold")
    await probe.wait_for("call started")
    network.kill(other)
    with trio.fail_after(1):
        await probe.wait_for("call cancelled")


async def test_service_is_waited_for_however_long_the_call_had_lasted(network, host, probe, begin, clock):
    async def publish():
        with use_actor_host(host.endpoint.actor_host):
            local = await host.supervisor.spawn(Subject, probe, restart="temporary")
        host.endpoint.publish("subject", local)
        return local

    first = await publish()
    call = await begin(
        network.endpoint.service(Subject, Service(host.endpoint.address, "subject")).hold_idempotent
    )
    await trio.sleep(LIMITS.restart_timeout + 1)
    await actors.kill(first)
    await trio.sleep(1)
    await publish()
    await probe.note("release call")
    assert await call.result() == "call"


async def test_closing_delivers_tells_and_then_refuses_calls(network, host, probe, clock):
    with use_actor_host(host.endpoint.actor_host):
        host.endpoint.publish("subject", local := await host.supervisor.spawn(Subject, probe))
    async with open_endpoint(network.endpoint.token, network=network.endpoint.network) as endpoint:
        ref = endpoint.service(Subject, Service(host.endpoint.address, "subject"))
        await actors.tell(ref.keep, large := bytes(600_000))
        await actors.tell(ref.keep, "last")
    assert await local.kept() == [large, "last"]
    for call in ref.add, lambda: actors.tell(ref.add):
        with pytest.raises(actors.ActorUnreachable, match="closed its connection"):
            await call()
