"""Large bytes and arrays between real processes, through shared memory and without it."""

import itertools
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from random import Random
from urllib.parse import urlsplit

import numpy
import pytest
import trio
import trio.testing

import actors
from actors._transport.ring import RING_BYTES
from actors.wire import LARGE_BUFFER_BYTES
from runtime.base._settings import limits_of
from tests.clusters import eventually, sigkill
from tests.runtime.client.freight import Depot

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")

HUGE = Random(0).randbytes(RING_BYTES + 1_000_001)
"""More than can leave while the peer reads nothing."""
LARGE = HUGE[:700_001]


@pytest.fixture(params=[True, False], ids=["ring", "socket"])
async def shares(request, cluster):
    """One end's refusal keeps a link's large messages, both ways, on its socket."""
    endpoint = cluster._session.endpoint
    endpoint.limits = limits_of(replace(cluster._session.settings, shared_memory=request.param))
    return request.param


def rings_in(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("trio-actors-ring")


def large_array():
    return numpy.frombuffer(HUGE, numpy.int32, 300_000).reshape(600, 500).copy()


def identical(one, other):
    """A plain `==` would have pytest explain a difference of megabytes."""
    return type(one) is type(other) and bool(numpy.array_equal(memoryview(one), memoryview(other)))


@asynccontextmanager
async def sending_half_way(depot, replies):
    """The worker is stopped during the block, with part of `HUGE` on its way to it."""

    async def send():
        replies.append(await depot.keep(HUGE))

    await depot.keep(LARGE)
    pid = (await actors.info(depot)).pid
    async with trio.open_nursery() as nursery:
        os.kill(pid, signal.SIGSTOP)
        try:
            nursery.start_soon(send)
            await trio.testing.wait_all_tasks_blocked()
            yield pid, nursery.cancel_scope
        finally:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)


async def test_every_kind_of_message_arrives_whole_and_as_a_copy(cluster, shares):
    depot = await cluster.spawn(Depot)
    array = large_array()
    values = [HUGE, array, array.T, bytearray(LARGE), HUGE[:LARGE_BUFFER_BYTES], b"small"]
    args, kwargs = await depot.echo(*values, data=LARGE, nested={"in": [array[::2], LARGE]})
    arrived = [*args, kwargs["data"], *kwargs["nested"]["in"]]
    sent = [*values, LARGE, array[::2], LARGE]
    assert [identical(*pair) for pair in zip(arrived, sent, strict=True)] == [True] * len(sent)
    assert args[1].flags.writeable
    assert rings_in((await actors.info(depot)).pid) == (2 if shares else 0)

    async def through_batch(value):
        assert identical(await depot.each(value), value)

    async with trio.open_nursery() as nursery:
        for value in array, LARGE, b"small", array + 1:
            nursery.start_soon(through_batch, value)

    # Changing a value once it has been sent changes nothing that arrives.
    buffer = bytearray(LARGE)
    async with depot.count_up(array, 10) as items:
        array[:] = 0
        # All are held at once, and together they go round the ring.
        counted = [item async for item in items]
    assert [identical(item, large_array() + by) for by, item in enumerate(counted, 1)] == [True] * 10

    async def clear():
        await trio.testing.wait_all_tasks_blocked()
        buffer[:] = bytes(len(buffer))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(clear)
        [_, arrived], _ = await depot.echo(HUGE, buffer)
    assert identical(arrived, bytearray(LARGE))


async def test_arrays_that_follow_one_another_keep_their_own_memory(cluster, shares):
    depot, grid = await cluster.spawn(Depot), large_array()
    records = numpy.zeros(60_000, numpy.dtype("i1,f8", align=True))[::2]
    arrays = [grid + 1, grid.T + 2, grid[:, ::2], records, numpy.arange(2_200_000.0), grid + 3, grid[1:]]
    kept = []
    for array in arrays * 2:
        await depot.echo(-grid)  # Its buffers are free for the next.
        kept.append((await depot.echo(array))[0][0])
    if shares:
        kept += [await cluster.run(numpy.asarray, array) for array in arrays]
        async with cluster.map(numpy.asarray, arrays) as results:
            kept += [each async for each in results]
        assert identical(await cluster.run(max, LARGE, b""), LARGE)
    for array, arrived in zip(itertools.cycle(arrays), kept):
        assert numpy.array_equal(array, arrived) and arrived.flags.writeable


async def test_an_http_body_arrives_whole(cluster):
    def post():
        connection = HTTPConnection(urlsplit(cluster.http_url).netloc, timeout=30)
        try:
            connection.request("POST", "/depot/keep", HUGE)
            return connection.getresponse().read()
        finally:
            connection.close()

    await cluster.deploy(Depot, route="/depot")
    assert identical(await trio.to_thread.run_sync(post), HUGE)
    [[replica]] = [each.replicas for each in (await cluster.status()).deployments if each.name == "Depot"]
    assert rings_in(replica.pid)


async def test_a_call_cancelled_half_way_never_runs_and_spoils_no_other(cluster, shares):
    depot, replies = await cluster.spawn(Depot), []
    async with sending_half_way(depot, replies) as (_, scope):
        scope.cancel()
        await trio.sleep_forever()
    assert identical(await depot.keep(HUGE[1:]), HUGE[1:])
    assert await depot.sizes() == [len(LARGE), len(HUGE) - 1]


async def test_a_call_goes_on_over_a_new_connection(cluster, shares):
    depot, replies = await cluster.spawn(Depot), []
    async with sending_half_way(depot, replies):
        actors.wire.target_of(depot).ready().outgoing._carrier.websocket.scope.cancel()
    assert identical(*replies, HUGE)
    assert await depot.sizes() == [len(LARGE), len(HUGE)]


async def test_a_peer_killed_half_way(cluster, shares):
    rings = rings_in(os.getpid())
    depot, replies = await cluster.spawn(Depot, restart="permanent"), []
    async with sending_half_way(depot, replies) as (pid, _):
        sigkill(pid)
    assert identical(*replies, HUGE)
    assert await depot.sizes() == [len(HUGE)]
    with pytest.raises(actors.ActorDied) as death:
        await depot.die_replying(len(HUGE))
    assert death.value.may_have_run
    await eventually(lambda: rings_in(os.getpid()) <= rings)
