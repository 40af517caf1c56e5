"""What `cluster.share` promises, on a cluster in which nothing fails."""

import asyncio
import gc
import itertools
import os
import sys
import threading
import weakref
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy
import pytest

import actors
import runtime
from runtime.client.sharing._files import MemoryFiles, open_file
from runtime.services._sharing import Ticket
from tests.clusters import eventually
from tests.runtime.client.sharing import cast
from tests.runtime.client.sharing.cast import Keeper, Owner, Table, file_of, files_held_by, ramp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")

TOTAL = float(ramp().sum())
LEFT, RIGHT = {"resources": {"left": 1}}, {"resources": {"right": 1}}
WORDS = [f"word {number}" for number in range(20_000)]


def allow_only_names(cluster):
    """Make this client refuse any message that is long enough to hold one of these tests' values."""
    endpoint = cluster._session.endpoint
    endpoint.limits = replace(endpoint.limits, max_message_size=50_000)


def equal(one, other):
    if type(one) is not type(other):
        return False
    if isinstance(one, numpy.ndarray):
        return one.dtype == other.dtype and numpy.array_equal(one, other)
    if isinstance(one, Table):
        return equal(vars(one), vars(other))
    with suppress(ValueError):  # It holds arrays.
        return one == other
    if isinstance(one, dict):
        return list(one) == list(other) and equal(list(one.values()), list(other.values()))
    return len(one) == len(other) and all(map(equal, one, other))


async def test_a_value_of_any_kind_keeps_its_type_and_travels_by_name_wherever_it_is(cluster):
    keeper = await cluster.spawn(Keeper, **RIGHT)
    allow_only_names(cluster)
    values = [
        *(ramp(), ramp().reshape(1000, 100).T, ramp().astype("datetime64[s]"), Table("t", ramp())),
        *(WORDS, tuple(WORDS), set(WORDS), dict.fromkeys(WORDS, 1), {"a": ramp(), "b": [ramp()]}),
        *(b"x" * 100_000, "x" * 100_000, bytearray(100_000), ramp().tolist(), None, 3, "short"),
    ]
    for value in values:
        async with cluster.share(value) as shared:
            assert equal(shared, value)
            assert equal(await cluster.run(cast.echo, shared), value)
            assert equal(await cluster.run(partial(cast.echo, value=shared)), value)
            await keeper.keep(shared)
            assert equal(await keeper.get(), value)
            await keeper.keep({"in": [(shared,)], "too": shared})
            assert equal((await keeper.get())["in"][0][0], value)
    with pytest.raises(actors.EncodingError, match="the limit is 50,000"):
        await keeper.keep(ramp())


async def test_annotations_are_checked_and_do_not_stop_the_name_from_travelling(cluster):
    await cluster.run(cast.echo, 1)
    allow_only_names(cluster)
    async with (
        cluster.share(Table("t", ramp())) as table,
        cluster.share({"rows": ramp()}) as columns,
        cluster.share(WORDS) as words,
        cluster.share(dict.fromkeys(WORDS, 1)) as counts,
        cluster.share(bytes(100_000)) as data,
    ):
        found = await cluster.run(cast.typed, table, columns, words, counts, data)
        assert found == ("t", file_of(table.rows), file_of(columns["rows"]), 20_000, 20_000, 100_000)
        with pytest.raises(actors.EncodingError, match=r"words\[0\]: expected int"):
            await cluster.run(cast.wants_ints, words)


async def test_the_values_of_libraries_travel_by_name_and_are_mapped(cluster):
    import pandas
    import pyarrow
    import scipy.sparse

    await cluster.run(cast.echo, 1)
    allow_only_names(cluster)
    frame = pandas.DataFrame({"x": ramp(20_000), "n": range(20_000), "word": WORDS})
    table = pyarrow.table({"x": ramp(20_000), "word": pyarrow.array(WORDS).dictionary_encode()})
    for value in frame, frame[["x"]], table, scipy.sparse.csr_array(ramp().reshape(100, -1)):
        async with cluster.share(value) as shared:
            assert type(shared) is type(value)
            total, file = cast.describe_numbers(shared)
            assert (total, file is not None) == (cast.describe_numbers(value)[0], True)
            assert await cluster.run(cast.describe_numbers, shared) == (total, file)
    async with cluster.share(frame) as shared:
        shared.loc[0, "word"] = "changed"
        with pytest.raises(actors.EncodingError, match="the limit is"):
            await cluster.run(len, shared)


async def test_members_and_slices_are_mapped_too(cluster):
    async with cluster.share((ramp(), {"y": ramp()})) as (x, rest):
        file = file_of(x)
        assert file is not None
        assert await cluster.run(cast.describe, rest["y"]) == (TOTAL, file)
        assert await cluster.run(cast.describe, x[1001:50_001]) == (sum(range(1001, 50_001)), file)
        assert await cluster.run(cast.describe, x[::2]) == (sum(range(0, 100_000, 2)), None)


async def test_what_a_lambda_uses_travels_by_name(cluster):
    await cluster.run(lambda: cast.echo(1))
    async with cluster.share(ramp()) as whole, cluster.share((ramp(), WORDS)) as (part, _):
        async with cluster.share(WORDS) as words, cluster.share(bytes(100_000)) as data:
            allow_only_names(cluster)
            same = [whole]
            found = await cluster.run(
                lambda: (cast.describe(whole), cast.describe(part), len(words), len(data), same[0] is whole)
            )
        assert found == ((TOTAL, file_of(whole)), (TOTAL, file_of(part)), 20_000, 100_000, True)
        whole[0] = 1
        with pytest.raises(actors.EncodingError, match="the limit is"):
            await cluster.run(lambda: whole[0])


async def test_constructors_streams_batches_tells_and_forwarding(cluster):
    async with cluster.share(ramp()) as shared:
        expected = TOTAL, file_of(shared)
        first = await cluster.spawn(Keeper, shared, **LEFT)
        assert await first.describe() == expected
        second = await cluster.spawn(Keeper, **RIGHT)
        await first.pass_to(second)
        assert await second.describe() == expected
        async with cluster.open_pool(Keeper, shared) as pool:
            assert await pool.describe() == expected
    async with cluster.share(ramp()) as shared, first.repeat(shared, 2) as items:
        assert [file_of(item) async for item in items] == [file_of(shared)] * 2
    async with cluster.share(ramp()) as shared:
        assert await first.totals(shared) == TOTAL
    async with cluster.share(ramp()) as shared:
        await actors.tell(first.keep, shared)
    del shared
    await actors.tell(first.keep, "after")
    assert await first.get_log() == ["ndarray", "str"]


async def test_it_is_a_snapshot_and_a_write_is_private(cluster):
    original = ramp()
    async with cluster.share(original) as shared:
        original[:] = 0
        for _ in range(3):
            assert equal(await cluster.run(cast.increment, shared, **LEFT), ramp() + 1)
        assert equal(shared, ramp())
        keeper = await cluster.spawn(Keeper, shared)
        assert await keeper.increment_and_total_both(shared) == (TOTAL + 100_000, TOTAL)


@pytest.mark.parametrize("has_pagemap", [True, False])
async def test_what_was_changed_is_sent_as_it_is_now(cluster, monkeypatch, has_pagemap):
    if not has_pagemap:
        monkeypatch.setattr("actors._values.segments._PAGEMAP", "/proc/self/no-such-file")
    async with cluster.share({"x": ramp(), "y": ramp(), "words": WORDS}) as shared:
        for change in (
            lambda: None,
            lambda: shared["words"].append("more"),
            lambda: shared["x"].__setitem__(-1, 7),
            lambda: shared.update(z=1),
        ):
            change()
            assert equal(await cluster.run(cast.echo, shared), shared)
        assert await cluster.run(cast.describe, shared["y"]) == (TOTAL, file_of(shared["y"]))


async def test_it_lives_for_the_block_and_while_a_receiver_uses_it(cluster, shared_cluster):
    left, right = (node.pid for node in shared_cluster.nodes)
    first, second = await cluster.spawn(Keeper, **LEFT), await cluster.spawn(Keeper, **RIGHT)
    async with cluster.share(ramp()) as shared:
        file = file_of(shared)
        await cluster.run(cast.total, shared, **LEFT)
        assert file in files_held_by(left)
        assert file not in files_held_by(right)
        await first.keep(shared)
    assert await cluster.run(cast.describe, shared) == (TOTAL, None)
    del shared
    await eventually(lambda: file not in files_held_by(os.getpid()))
    await first.pass_to(second)
    assert await second.describe() == (TOTAL, file)
    await first.keep(None)
    await actors.kill(second)
    holders = left, right, await first.pid()
    await eventually(lambda: not any(file in files_held_by(pid) for pid in holders))


async def test_actors_and_tasks_can_share(cluster):
    file, described = await cluster.run(cast.share_in_plain_task)
    assert file is not None
    assert described == (TOTAL, file)
    owner = await cluster.spawn(Owner, 100_000)
    async with owner.repeat(None, 1) as items:
        assert [cast.describe(item) async for item in items] == [await owner.describe()]
    other = await cluster.spawn(Owner, 100_000)
    assert cast.describe(await other.get()) == await other.describe()


async def test_a_value_that_cannot_be_sent_is_refused(cluster):
    with pytest.raises(actors.EncodingError, match=r"value\[1\]: cannot send"):
        async with cluster.share([ramp(), object()]):
            pass


async def test_large_values_that_follow_one_another_never_change_an_earlier_one(cluster, shared_cluster):
    length, keeper = 1_200_000, await cluster.spawn(Keeper, **LEFT)
    async with cluster.share(ramp(length)) as shared:
        await keeper.keep(shared)
        kept_file = file_of(shared)
        assert equal(await cluster.run(cast.increment, shared, **LEFT), ramp(length) + 1)
    async with cluster.share(ramp(length) + 1) as ours:
        pass
    files = []

    async def share_another():
        value = ramp(length - len(files)) * len(files)
        async with cluster.share(value) as shared:
            files.append(file_of(shared))
            assert await cluster.run(cast.describe, shared, **LEFT) == (value.sum(), files[-1])
            assert equal(shared, value)
        del shared
        await eventually(lambda: files[-1] not in files_held_by(shared_cluster.nodes[0].pid))
        return len(set(files)) < len(files) or not actors.wire.suits_huge_pages(value.nbytes)

    del shared
    await eventually(share_another)
    assert await keeper.describe() == (ramp(length).sum(), kept_file)
    assert equal(ours, ramp(length) + 1)
    await eventually(lambda: not files_held_by(os.getpid()) & {*files})


async def test_a_file_is_reused_only_once_its_last_mapping_is_gone():
    here = actors.wire.Address("ws://127.0.0.1:1", "a")
    first, second = (Ticket(bytes([n] * 8), 9_000_000, here, here, True) for n in (1, 2))
    if not actors.wire.suits_huge_pages(first.size):
        pytest.skip("this kernel's files are not reused")
    files = MemoryFiles()
    async with AsyncExitStack() as until_released:
        with files.filling(first, None, until_released) as file:
            file.write(0, b"first")
        segment = actors.wire.Segment(first.id, open_file(os.getpid(), file.fd, first), first.size, b"")
        view = segment.view(0, first.size)
        os.close(segment.fd)
    assert (files.take_spare(second), bytes(view[:5])) == (None, b"first")
    del view
    spare = files.take_spare(second)
    assert open_file(os.getpid(), spare, first) is None
    os.close(spare)


@pytest.mark.parametrize("is_reused", [False, True])
async def test_only_a_file_that_is_reused_is_given_huge_pages(monkeypatch, is_reused):
    here = actors.wire.Address("ws://127.0.0.1:1", "a")
    ticket = Ticket(bytes([1] * 8), 9_000_000, here, here, True)
    if not actors.wire.suits_huge_pages(ticket.size):
        pytest.skip("this kernel's files are not reused")
    files, sizes = MemoryFiles(), []
    monkeypatch.setattr(actors.wire, "move_to_huge_pages", lambda _, size: sizes.append(size))
    for _ in range(1 + is_reused):
        async with AsyncExitStack() as until_released:
            with files.filling(ticket, files.take_spare(ticket), until_released) as file:
                file.prepare()
    files.close_spares()
    assert sizes == [ticket.size] * is_reused


async def test_an_actor_in_the_same_process_maps_it_too(cluster):
    async with cluster.share(ramp()) as shared, actors.open_supervisor() as supervisor:
        keeper = await supervisor.spawn(Keeper)
        assert await keeper.describe(shared) == (TOTAL, file_of(shared))


def test_from_synchronous_code_and_asyncio(shared_cluster):
    with runtime.sync.connect(shared_cluster.url, token=shared_cluster.token) as cluster:  # noqa: SIM117
        with cluster.share(Table("t", ramp())) as shared:
            assert cluster.run(cast.describe_first, shared) == (TOTAL, file_of(shared.rows) or "mapped")

    async def main():
        async with shared_cluster.connect() as cluster, cluster.share(ramp()) as shared:
            assert await cluster.run(cast.describe, shared) == (TOTAL, file_of(shared) or "mapped")

    asyncio.run(main())


def test_synchronous_code_lets_go_of_a_value_without_the_garbage_collector(shared_cluster):
    with runtime.sync.connect(shared_cluster.url, token=shared_cluster.token) as cluster:
        gc.disable()
        try:
            with cluster.share(ramp()) as shared:
                future = cluster.submit(cast.describe, shared)
            expected, is_dropped = (TOTAL, file_of(shared)), threading.Event()
            weakref.finalize(shared, is_dropped.set)
            del shared
            assert future.result() == expected
            assert is_dropped.wait(30)
        finally:
            gc.enable()


async def mapped(cluster, function, items, **options):
    async with cluster.map(function, items, **options) as results:
        return [result async for result in results]


async def test_map_shares_the_arguments_of_a_partial(cluster, shared_cluster):
    [(total, file)] = set(await mapped(cluster, partial(cast.describe, ramp()), range(8)))
    assert (total, file is not None) == (TOTAL, True)
    for each in await mapped(cluster, partial(cast.increment, ramp()), range(8)):
        assert equal(each, ramp() + 1)
        assert file_of(each) is None
    holders = os.getpid(), *(node.pid for node in shared_cluster.nodes)
    await eventually(lambda: not any(file in files_held_by(pid) for pid in holders))


async def test_map_sends_what_a_lambda_carries_once(cluster):
    array = ramp()
    await cluster.run(lambda: cast.echo(1))
    allow_only_names(cluster)
    # The node is on this machine, so it opens this process's file, and no message holds the array.
    assert await mapped(cluster, lambda index: float(array[index]), range(5)) == [0, 1, 2, 3, 4]


async def test_map_shares_an_object_that_recurs_in_its_items(cluster):
    keeper, array = await cluster.spawn(Keeper), ramp()
    for function in cast.describe_first, keeper.describe_first:
        for items in [(array, n) for n in range(6)], (Table(str(n), array) for n in range(6)):
            _, *rest = await mapped(cluster, function, items)
            [(total, file)] = set(rest)
            assert (total, file is not None) == (TOTAL, True)
    assert set(await mapped(cluster, cast.describe, (ramp() for _ in range(4)))) == {(TOTAL, None)}


async def test_map_sees_a_buffer_that_a_generator_refills(cluster):
    def refill():
        buffer = numpy.zeros(100_000)
        for value in 0, 0, 0, 1, 2:
            buffer[-1] = value
            yield buffer

    assert await mapped(cluster, cast.total, refill(), max_in_flight=1) == [0, 0, 0, 1, 2]


async def test_map_keeps_the_order_of_calls_while_it_shares(cluster):
    keeper, array = await cluster.spawn(Keeper), ramp()
    items = [array, array, 1, "two", array, None]
    await mapped(cluster, keeper.keep, items)
    assert await keeper.get_log() == [type(item).__name__ for item in items]


async def test_map_sees_what_the_program_changes_between_items(cluster):
    weights = numpy.zeros(100_000)
    for function, items in (partial(cast.describe, weights), range(4)), (cast.describe, [weights] * 4):
        weights[0], seen = 0, []
        async with cluster.map(function, items, max_in_flight=1) as results:
            async for total, _ in results:
                seen.append(total)
                weights[0] += 1
        assert seen == [0, 1, 2, 3]


@pytest.mark.parametrize("in_flight", [2, 8])
async def test_map_sees_a_change_in_each_item_that_it_takes_afterwards(cluster, in_flight):
    weights, keeper = numpy.zeros(1_000_000), await cluster.spawn(Keeper)
    for function, items in [
        (partial(cast.describe, weights), itertools.count()),
        (cast.describe, [weights] * 40),
        (keeper.describe, [weights] * 40),
    ]:
        weights[0] = 0
        async with cluster.map(function, items, max_in_flight=in_flight) as results:
            before = [await anext(results) for _ in range(4)]
            weights[0] = 1
            after = [(await anext(results))[0] for _ in range(in_flight + 4)]
        assert before[-1][0] == 0 and before[-1][1] is not None
        assert after[in_flight:] == [1] * 4


async def test_map_shares_the_arguments_of_a_partial_of_an_actors_method(cluster):
    keeper = await cluster.spawn(Keeper)
    allow_only_names(cluster)
    assert await mapped(cluster, partial(keeper.element, ramp()), range(3)) == [0, 1, 2]
