"""xoscar: an actor in a sub-pool's process, on uvloop."""

import uvloop
import xoscar

from tests.benchmarks import timing
from tests.benchmarks.on_asyncio import run_together


class Echo(xoscar.Actor):
    async def size(self, payload):
        return len(payload)


async def calls():
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=1) as pool:
        elsewhere = xoscar.allocate_strategy.ProcessIndex(1)
        echo = await xoscar.create_actor(Echo, address=pool.external_address, allocate_strategy=elsewhere)
        await timing.measure_latency("actor call", lambda: echo.size(b""), 0)
        await timing.measure_throughput("actor calls", lambda: echo.size(b""), 0, run_together)


if __name__ == "__main__":
    uvloop.run(calls())
