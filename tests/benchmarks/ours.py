"""Our side, with everything as a user gets it."""

import os
import sys
from functools import partial

import trio

import actors
import runtime
from tests.benchmarks import echo_proto, timing


class Echo(actors.Actor):
    @runtime.endpoint
    async def size(self, payload: bytes) -> int:
        return len(payload)

    @runtime.grpc_method(echo_proto.PATH)
    async def size_over_grpc(self, payload):
        return echo_proto.Size(value=len(payload.value))

    @actors.idempotent
    async def pid(self) -> int:
        await trio.sleep(0.01)
        return os.getpid()


async def run_together(functions):
    results = []

    async def run(function):
        results.append(await function())

    async with trio.open_nursery() as nursery:
        for function in functions:
            nursery.start_soon(run, function)
    return results


async def calls(cluster):
    call = partial((await cluster.spawn(Echo)).size, b"")
    await trio.sleep(timing.SECONDS / 2)  # The rest of the cluster is still starting.
    await timing.measure_latency("actor call", call, 0)
    await timing.measure_throughput("actor calls", call, 0, run_together)


async def serving(cluster):
    for setting, max_ongoing in ("default", None), ("100", 100):
        echo = await cluster.deploy(Echo, route="/echo", grpc=True, max_ongoing=max_ongoing)
        await trio.sleep(timing.SECONDS / 2)
        await timing.measure_handle(setting, echo.size, run_together)
        url = f"{cluster.http_url}/echo/size"
        await trio.to_thread.run_sync(timing.measure_from_outside, setting, url, cluster.grpc_address)
        await cluster.undeploy("Echo")
    echo = await cluster.deploy(Echo, replicas=2, concurrency=5)
    await timing.measure_replacement(echo.pid, run_together, trio.sleep)


async def tasks(cluster):
    async def negate_all(items):
        async with cluster.map(timing.negate, items) as results:
            return [each async for each in results]

    await trio.to_thread.run_sync(timing.measure_tasks, partial(trio.from_thread.run, negate_all))


async def main(suite):
    async with runtime.open_cluster() as cluster:
        await {"calls": calls, "serving": serving, "tasks": tasks}[suite](cluster)


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
