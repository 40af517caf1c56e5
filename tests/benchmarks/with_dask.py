"""Dask: a worker process for each core, with one thread each."""

import asyncio
import os

from distributed import Client, LocalCluster

from tests.benchmarks import timing
from tests.benchmarks.on_asyncio import run_together


class Echo:
    async def size(self, payload):
        return len(payload)


async def call_actor(scheduler):
    async with Client(scheduler, asynchronous=True) as client:
        echo = await client.submit(Echo, actor=True)
        await timing.measure_latency("actor call", lambda: echo.size(b""), 0)
        await timing.measure_throughput("actor calls", lambda: echo.size(b""), 0, run_together)


if __name__ == "__main__":
    options = {"n_workers": len(os.sched_getaffinity(0)), "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        timing.measure_tasks(lambda items: client.gather(client.map(timing.negate, items, pure=False)))
        asyncio.run(call_actor(cluster.scheduler_address))
