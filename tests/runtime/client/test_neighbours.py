"""A call that kills its worker, among harmless ones, with real processes."""

import os
from functools import partial

import outcome

import actors
import runtime
from tests.actors.remote.test_neighbours import gather
from tests.runtime.ingress.support import async_client_for

SIZES = [*range(20), 30_000, 12_000_000, 1, 300_000, *range(10), -1, *range(10)]


def text_or_death(size: int) -> str:
    if size < 0:
        os._exit(1)
    return "x" * size


class Fragile(actors.Actor):
    @runtime.endpoint
    async def text(self, size: int) -> str:
        return text_or_death(size)


async def test_a_call_that_kills_its_worker_fails_alone(cluster):
    actor = await cluster.spawn(Fragile, restart="permanent")
    handle = await cluster.deploy(Fragile, route="/fragile", max_ongoing=100)
    async with async_client_for(cluster.http_url) as http:

        async def post(size):
            return (await http.post("/fragile/text", json={"size": size})).raise_for_status().json()

        for call in actor.text, handle.text, partial(cluster.run, text_or_death), post:
            await call(0)
            outcomes = await gather(*[partial(call, size) for size in SIZES])
            sizes = [len(each.value) if isinstance(each, outcome.Value) else -1 for each in outcomes]
            assert sizes == SIZES
