"""Queues count bytes, and that makes no deadlock."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from functools import partial

import pytest
import trio

import actors
from actors._local import reply_backlog
from actors._local.host import current_actor_host
from actors._transport import messages
from tests.actors.remote.test_neighbours import gather

LARGE = bytes(100_000)


@pytest.fixture(autouse=True)
def room_for_five(monkeypatch):
    for module in messages, reply_backlog:
        monkeypatch.setattr(module, "MAX_QUEUED_BYTES", 5 * len(LARGE))


class Sink(actors.Actor):
    def __init__(self) -> None:
        self._most = self._given = 0
        self._taken = []

    async def take(self, data: bytes, number: int = 0) -> int:
        await trio.sleep(0.1)
        mailboxes = (each.mailbox for each in current_actor_host().running_actors.values())
        self._most = max(self._most, *(each.load for each in mailboxes))
        self._taken.append(number)
        return len(data)

    @actors.stream
    async def read(self, data: bytes, count: int = 1) -> AsyncIterator[int]:
        size = await self.take(data)
        for _ in range(count):
            yield size

    async def give(self) -> bytes:
        self._given += 1
        return LARGE

    async def flood(self, other: "Sink") -> None:
        await trio.sleep(0.1)
        for number in range(20):
            await actors.tell(other.take, LARGE, number)

    async def report(self) -> tuple[int, int, list[int]]:
        return self._most, self._given, self._taken


class Meeting(actors.Actor, concurrency=20):
    def __init__(self) -> None:
        self._count, self._all_here = 0, trio.Event()

    async def join(self, data: bytes) -> None:
        self._count += 1
        if self._count == 20:
            self._all_here.set()
        await self._all_here.wait()


async def read_one(ref, data):
    async with ref.read(data) as items:
        return await anext(items)


@pytest.mark.parametrize("send", ["call", "tell", "stream"])
async def test_a_mailbox_holds_only_so_many_bytes(host, send, clock):
    sink = await host.spawn(Sink)
    sends = {"call": sink.take, "tell": partial(actors.tell, sink.take), "stream": partial(read_one, sink)}
    for each in await gather(*[partial(sends[send], LARGE)] * 30):
        each.unwrap()
    most, _, taken = await sink.report()
    assert len(taken) == 30
    assert most in (5, 6)


async def test_messages_over_the_limit_pass(host, clock):
    sink = await host.spawn(Sink)
    outcomes = await gather(*[partial(sink.take, LARGE * 10)] * 4)
    assert [each.unwrap() for each in outcomes] == [10 * len(LARGE)] * 4
    assert (await sink.report())[0] == 2


async def test_calls_that_can_run_together_are_not_held_back(host, clock):
    meeting = await host.spawn(Meeting)
    with trio.fail_after(1):
        await gather(*[partial(meeting.join, LARGE)] * 20)


@pytest.mark.parametrize("whom", ["each other", "itself"])
async def test_actors_that_tell_more_than_the_limit_do_not_deadlock(network, host, whom, clock):
    one, other = await host.spawn(Sink), await (await network.add_host("other")).spawn(Sink)
    pairs = [(one, other), (other, one)] if whom == "each other" else [(one, one)]
    with trio.fail_after(15):
        for each in await gather(*[partial(sender.flood, receiver) for sender, receiver in pairs]):
            each.unwrap()
        await trio.sleep(3)
        assert (await one.report())[2] == list(range(20))


async def test_one_task_can_open_many_large_streams_before_it_reads_any(host, clock):
    sink = await host.spawn(Sink)
    with trio.fail_after(15):
        async with AsyncExitStack() as stack:
            streams = [await stack.enter_async_context(sink.read(LARGE, 100)) for _ in range(12)]
            assert [len([item async for item in each]) for each in streams] == [100] * 12


async def test_waiting_senders_can_be_cancelled_and_follow_a_restart(host, begin, clock):
    sink = await host.spawn(Sink)
    calls = [await begin(sink.take, LARGE, number) for number in range(20)]
    for each in calls[3:10]:
        await each.cancel()
    await actors.kill(sink)
    assert [await each.result() for each in calls[10:]] == [len(LARGE)] * 10


async def test_a_slow_readers_replies_are_bounded_and_hold_up_nobody_else(network, host, begin, clock):
    sink, bystander = await host.spawn(Sink), await host.spawn(Sink)
    await gather(sink.report, bystander.report)
    network.delay(1)
    calls = await begin(gather, *[sink.give] * 30, sink.report)
    await begin(bystander.flood, sink)
    await trio.sleep(1.5)
    [running] = [x for x in host.endpoint.actor_host.running_actors.values() if x.mailbox.load > 20]
    assert running.mailbox.instance._given == 5
    assert running.mailbox.instance._taken
    *given, report = [each.unwrap() for each in await calls.result()]
    assert given == [LARGE] * 30
    assert report[1] == 30


class Gatherer(Sink, concurrency=2):
    async def warm_up(self) -> int:
        return await self._same(1)

    @actors.batched()
    async def _same(self, numbers: list[int]) -> list[int]:
        return numbers


async def test_a_batch_on_self_does_not_lift_the_bound_on_replies(network, host, begin, clock):
    gatherer = await host.spawn(Gatherer)
    await gatherer.warm_up()
    network.delay(1)
    calls = await begin(gather, *[gatherer.give] * 30)
    await trio.sleep(1.5)
    running = host.endpoint.actor_host.running_actors.values()
    assert [x.mailbox.instance._given for x in running if x.interface.cls is Gatherer] == [5]
    assert [each.unwrap() for each in await calls.result()] == [LARGE] * 30
