"""Our side, with everything as a user gets it."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Sized
from dataclasses import astuple
from functools import partial
from pathlib import Path

import trio

import actors
import runtime
from tests.benchmarks import timing
from tests.benchmarks.values import measure_values


class Echo(actors.Actor):
    @runtime.endpoint
    async def size(self, payload: bytes) -> int:
        return len(payload)

    async def length(self, value: Sized) -> int:
        return len(value)

    @actors.stream
    async def count(self, items: int) -> AsyncIterator[int]:
        for number in range(items):
            yield number

    async def emojize(self) -> str:
        return timing.emojize()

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
    async def start_echo():
        return (await cluster.spawn(Echo)).size

    async def read_stream(items):
        async with echo.count(items) as numbers:
            return [each async for each in numbers]

    async def negate_all(items):
        async with cluster.map(timing.negate, items) as results:
            return [each async for each in results]

    await timing.measure_actor(start_echo, run_together, trio.sleep)
    echo = await cluster.spawn(Echo)
    await timing.measure_stream(read_stream)
    async with actors.open_supervisor() as supervisor:
        await timing.measure_in_process((await supervisor.spawn(Echo)).size)
    await trio.to_thread.run_sync(timing.measure_tasks, partial(trio.from_thread.run, negate_all))
    async with runtime.open_cluster(settings=runtime.Settings(shared_memory=False)) as apart:
        size_of = (await apart.spawn(Echo)).size
        await trio.sleep(timing.SECONDS)
        await timing.measure_arguments("argument over TCP", size_of)
    await calls_under_tls()


async def calls_under_tls():
    from tests.certificates import issue

    with tempfile.TemporaryDirectory() as folder:
        async with runtime.open_cluster(tls=runtime.TlsFiles(*astuple(issue(Path(folder))))) as cluster:
            call = partial((await cluster.spawn(Echo)).size, b"")
            await timing.measure_latency("actor call under TLS", call, 0)
            await timing.measure_throughput("actor calls under TLS", call, 0, run_together)


async def values(cluster):
    async def share_and_total(array, tasks):
        async with cluster.share(array) as shared:
            return await run_together([partial(cluster.run, timing.total, shared)] * tasks)

    await trio.to_thread.run_sync(timing.measure_sharing, partial(trio.from_thread.run, share_and_total))
    await measure_values((await cluster.spawn(Echo)).length)


async def environments(cluster):
    async def start_and_emojize(requirement):
        return await (await cluster.spawn(Echo, env=runtime.Env(pip=[requirement]))).emojize()

    await trio.sleep(timing.SECONDS)
    await timing.measure_environment(start_and_emojize)


async def serving(cluster):
    from tests.benchmarks.our_grpc_echo import GrpcEcho

    for setting, max_ongoing in ("default", None), ("100", 100):
        echo = await cluster.deploy(GrpcEcho, route="/echo", grpc=True, max_ongoing=max_ongoing)
        await trio.sleep(timing.SECONDS / 2)
        await timing.measure_handle(setting, echo.size, run_together)
        url = f"{cluster.http_url}/echo/size"
        await trio.to_thread.run_sync(timing.measure_from_outside, setting, url, cluster.grpc_address)
        await cluster.undeploy("GrpcEcho")
    echo = await cluster.deploy(Echo, replicas=2, concurrency=5)
    timing.check(await timing.measure_replacement(echo.pid, run_together, trio.sleep), 0)


async def apps(cluster):
    from tests.benchmarks.our_web_app import WebApp

    await cluster.deploy(WebApp, route="/app")
    await trio.sleep(timing.SECONDS / 2)
    await trio.to_thread.run_sync(timing.measure_from_outside, "app", f"{cluster.http_url}/app")


async def embedding(cluster):
    from tests.benchmarks.model import REPLICAS
    from tests.benchmarks.our_embedder import Embedder

    await cluster.deploy(Embedder, route="/model", replicas=REPLICAS)
    await trio.to_thread.run_sync(timing.measure_from_outside, "model", f"{cluster.http_url}/model/embed")


async def main(suite):
    async with runtime.open_cluster() as cluster:
        suites = calls, values, environments, serving, apps, embedding
        await {each.__name__: each for each in suites}[suite](cluster)


if __name__ == "__main__":
    trio.run(main, sys.argv[1])
