"""Monarch: an actor in a process of this host."""

import asyncio

from monarch.actor import Actor, endpoint, this_host

from tests.benchmarks import timing
from tests.benchmarks.on_asyncio import run_together


class Echo(Actor):
    @endpoint
    async def measure(self, payload):
        return len(payload)


async def start_echo():
    echo = this_host().spawn_procs().spawn("echo", Echo)

    async def size_of(payload):
        return await echo.measure.call_one(payload)

    return size_of


async def calls():
    await timing.measure_actor(start_echo, run_together, asyncio.sleep)


if __name__ == "__main__":
    asyncio.run(calls())
