"""Seeded storms of calls, cancellations, kills and cuts, after which the promises must still hold."""

import itertools
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import contextmanager

import pytest
import trio

import actors
from actors._calls.chains import chains
from actors.testing import check_leaks, open_network

CONCURRENCY = 2


class Ledger(actors.Actor, concurrency=CONCURRENCY, mailbox=3):
    """Writes each message's ticket in `started`. A ticket is its sender and a rising number."""

    def __init__(self, started, rng):
        self.started = started
        self.rng = rng
        self.turns = 0

    @contextmanager
    def turn(self):
        self.turns += 1
        try:
            assert self.turns <= CONCURRENCY
            yield
        finally:
            self.turns -= 1

    async def work(self, ticket):
        self.started.append(ticket)
        await self.pause()
        return ticket

    async def pause(self):
        with self.turn():
            if self.rng.random() < 0.7:
                await trio.sleep(self.rng.choice([0, 0.01, 0.02]))

    @actors.shielded
    async def insist(self, ticket):
        return await self.work(ticket)

    @actors.batched(max_size=3, max_wait=0.01)
    async def batch(self, tickets: list) -> list:
        self.started += tickets
        await self.pause()
        return tickets

    @actors.batched(max_size=4, max_wait=0.03)
    async def other_batch(self, tickets: list) -> list:
        self.started += tickets
        await self.pause()
        return tickets

    @actors.stream
    async def items(self, ticket) -> AsyncIterator:
        self.started.append(ticket)
        for _ in range(3):
            await self.pause()
            yield ticket


class Storm:
    def __init__(self, ledger, rng):
        self.ledger = ledger
        self.rng = rng
        self.answered = set()
        self.ordered = set()
        self.known_not_run = set()

    async def send(self, sender):
        for number in range(40):
            ticket = sender, number
            with trio.move_on_after(self.rng.choice([0.01, 0.02, 0.05, 1000])):
                try:
                    await self._send_one(ticket)
                except actors.ActorDied as error:
                    if not error.may_have_run:
                        self.known_not_run.add(ticket)

    async def _send_one(self, ticket):
        method = getattr(self.ledger, self.rng.choice(["work", "insist", "batch", "other_batch"]))
        chance = self.rng.random()
        if chance < 0.4:
            await actors.tell(method, ticket)
            self.ordered.add(ticket)
            return
        if chance < 0.8:
            assert await method(ticket) == ticket
        else:
            async with self.ledger.items(ticket) as items:
                for _ in range(self.rng.randint(1, 3)):
                    assert await anext(items) == ticket
        self.answered.add(ticket)
        self.ordered.add(ticket)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("far", "fault"), [(False, "none"), (False, "kill"), (True, "none"), (True, "cut"), (True, "both")]
)
async def test_storm(clock, caplog, far, fault, seed):
    rng, started = random.Random(seed), []

    async def make_trouble():
        while fault != "none":
            await trio.sleep(rng.choice([0.05, 0.1, 0.3]))
            if fault == "cut" or (fault == "both" and rng.random() < 0.5):
                network.cut(host)
            else:
                await actors.kill(ledger)

    budget = {"max_restarts": 1000, "within": 0.01}
    async with check_leaks(), open_network(seed=seed) as network, actors.open_supervisor(**budget) as near:
        host = await network.add_host("far", **budget)
        network.delay(rng.choice([0, 0.005]))
        ledger = await (host if far else near).spawn(Ledger, started, rng)
        storm = Storm(ledger, rng)
        with trio.fail_after(100):
            async with actors.open_background() as background, trio.open_nursery() as senders:
                background.start_soon(make_trouble)
                for sender in range(5):
                    senders.start_soon(storm.send, sender)
            await trio.sleep(5)
            await ledger.pause()
            assert actors.wire.target_of(ledger).ready().busy == 0
            await actors.stop(ledger)

    assert max(Counter(started).values()) == 1
    assert storm.answered <= set(started)
    assert not storm.known_not_run & set(started)
    if fault in ("none", "cut"):
        assert storm.ordered <= set(started)
    in_order = sorted((ticket for ticket in started if ticket in storm.ordered), key=lambda ticket: ticket[0])
    assert all(earlier < later for earlier, later in itertools.pairwise(in_order))
    assert (caplog.records, chains) == ([], {})
