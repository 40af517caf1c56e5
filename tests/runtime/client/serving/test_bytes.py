"""A replica's queue counts bytes too."""

from functools import partial

import pytest
import trio

import actors
import runtime
from actors._calls.scope import current_actor
from actors._transport import messages
from runtime.testing import open_simulated_cluster
from tests.actors.remote.test_neighbours import gather


class Plain(actors.Actor):
    async def take(self, data: bytes) -> int:
        await trio.sleep(0.1)
        return current_actor.get().mailbox.load


class Keyed(Plain, keyed=True):
    state: int


@pytest.mark.parametrize("cls", [Plain, Keyed])
async def test_a_replica_holds_only_so_many_bytes(autojump_clock, monkeypatch, cls):
    monkeypatch.setattr(messages, "MAX_QUEUED_BYTES", 500_000)
    async with open_simulated_cluster(nodes=1) as cluster:
        handle = runtime.with_key(await cluster.deploy(cls, max_ongoing=20), "a")
        outcomes = await gather(*[partial(handle.take, bytes(100_000))] * 30)
        assert max(each.unwrap() for each in outcomes) == 5


async def test_all_the_calls_that_fit_go_on_once_the_bytes_have_drained(autojump_clock, monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_BYTES", 5_000_000)
    async with open_simulated_cluster(nodes=1) as cluster:
        handle = await cluster.deploy(Keyed, max_ongoing=50)
        await runtime.with_key(handle, "first").take(b"")
        sizes = [3_000_000] * 2 + [100_000] * 20
        calls = [partial(runtime.with_key(handle, str(n)).take, bytes(size)) for n, size in enumerate(sizes)]
        assert max(each.unwrap() for each in await gather(*calls)) >= 20
