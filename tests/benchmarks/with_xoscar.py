"""xoscar: an actor in a sub-pool's process, on uvloop."""

import asyncio

import uvloop
import xoscar

from tests.benchmarks import timing
from tests.benchmarks.on_asyncio import run_together


class Echo(xoscar.Actor):
    async def size(self, payload):
        return len(payload)

    @xoscar.generator
    async def count(self, items):
        for number in range(items):
            yield number


async def calls():
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=1) as pool:

        def create(process):
            place = xoscar.allocate_strategy.ProcessIndex(process)
            return xoscar.create_actor(Echo, address=pool.external_address, allocate_strategy=place)

        far, near = await create(1), await create(0)

        async def start_echo():
            return far.size

        async def read_stream(items):
            return [each async for each in await far.count(items)]

        await timing.measure_actor(start_echo, run_together, asyncio.sleep, can_start_more=False)
        await timing.measure_stream(read_stream)
        await timing.measure_in_process(near.size)


if __name__ == "__main__":
    uvloop.run(calls())
