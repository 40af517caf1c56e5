"""Nothing waits behind a large message, and nothing grows without limit."""

import gc
from collections import Counter

import trio

import actors
from actors._transport.messages import STREAM_CREDIT
from actors.testing import Limits
from actors.wire import Service, open_endpoint
from tests.actors.calls.cast import Subject

LARGE = bytes(12 * 1024**2)


async def test_large_payload_holds_up_no_cancel_heartbeat_or_other_actor(
    network, host, far, probe, begin, clock
):
    other = await host.spawn(Subject, probe)
    held = await begin(other.hold)
    connections = set(network._fabric.streams)
    # A megabyte is in flight at a time, so the payload takes longer than a connection may be silent.
    network.delay(0.5)
    large = await begin(far.keep, LARGE)
    await held.cancel()
    assert await other.add() == 1
    assert not large.done
    await large.result()
    assert "call cancelled" in await probe.notes()
    assert connections <= set(network._fabric.streams)


async def test_cancelled_large_call_stops_being_sent(network, far, begin, clock):
    network.delay(0.5)
    large = await begin(far.keep, LARGE)
    await large.cancel()
    with trio.fail_after(4):
        assert await far.kept() == []


async def test_endless_stream_with_a_paused_reader(far, clock):
    async with far.endless() as items:
        await anext(items)
        await trio.sleep(60)
        assert await far.add(0) == STREAM_CREDIT
        assert [await anext(items) for _ in range(100)] == list(range(2, 102))


async def test_shutdown_is_bounded_when_the_peer_never_reads(network, host, far, clock):
    host.endpoint.publish("far", far)
    async with open_endpoint(network.endpoint.token, network=network.endpoint.network) as endpoint:
        ref = endpoint.service(Subject, Service(host.endpoint.address, "far"))
        await ref.add()
        network.delay(1000)
        await actors.tell(ref.keep, LARGE)
        began = trio.current_time()
    assert trio.current_time() - began <= 2 * Limits().flush_timeout


async def test_tables_and_tasks_level_off(network, probe, clock):
    async def cycle():
        ref = await host.spawn(Subject, probe, name="reused")
        await ref.add()
        with trio.move_on_after(0.01):
            await ref.hold()
        await actors.kill(ref)
        await ref.add()
        await actors.stop(ref)

    async def census(cycles):
        for _ in range(cycles):
            await cycle()
        await trio.sleep(0.1)
        gc.collect()
        # Not cancel scopes: Trio keeps up to a thousand finished ones in its heap of deadlines.
        return Counter(
            kind
            for kind in map(type, gc.get_objects())
            if str(kind.__module__).startswith("actors.") or kind in (trio.lowlevel.Task, trio.Nursery)
        )

    # Two tables remember the recent past. Shrink them, so that they are full after a few cycles.
    host = await network.add_host("far", within=0.001)
    host.endpoint.actor_host.retired = actors.wire.BoundedDict(5)
    before = await census(10)
    growth = await census(100) - before
    assert {kind: count for kind, count in growth.items() if count > 20} == {}
