"""Ray's actors, tasks and environments. A blocking `get` is its quickest way to wait for one call."""

import asyncio
import os
import sys
import time

import ray

from tests.benchmarks import timing
from tests.benchmarks.values import measure_values


@ray.remote
class Echo:
    def size(self, payload):
        return len(payload)

    def count(self, items):
        for number in range(items):  # noqa: UP028  # Ray calls `send`, which a range lacks.
            yield number

    def emojize(self):
        return timing.emojize()


async def calls():
    echoes = []

    async def start_echo():
        echoes.append(echo := Echo.remote())

        async def size_of(payload):
            return ray.get(echo.size.remote(payload))

        return size_of

    async def read_stream(items):
        return ray.get(list(echoes[0].count.remote(items)))

    await timing.measure_actor(start_echo, None, asyncio.sleep)
    count_calls(echoes[0], timing.SECONDS / 4)
    timing.report("actor calls, per s", count_calls(echoes[0], timing.SECONDS))
    await timing.measure_stream(read_stream)
    negate = ray.remote(timing.negate)
    timing.measure_tasks(lambda items: ray.get([negate.remote(each) for each in items]))


def count_calls(echo, seconds):
    """Replies are fetched fifty at a time, which is quicker in Ray than awaiting each."""
    half = timing.IN_FLIGHT // 2
    began, count = time.perf_counter(), 0
    older = [echo.size.remote(b"") for _ in range(half)]
    while time.perf_counter() < began + seconds:
        newer = [echo.size.remote(b"") for _ in range(half)]
        timing.check(ray.get(older), [0] * half)
        older, count = newer, count + half
    return count / (time.perf_counter() - began)


async def values():
    total = ray.remote(timing.total)

    def share_and_total(array, tasks):
        shared = ray.put(array)
        return ray.get([total.remote(shared) for _ in range(tasks)])

    timing.measure_sharing(share_and_total)
    echo = Echo.remote()

    async def length_of(value):
        return ray.get(echo.size.remote(value))

    await measure_values(length_of)


async def environments():
    echoes = []

    async def start_and_emojize(requirement):
        echoes.append(Echo.options(runtime_env={os.environ["BENCHMARK_INSTALLER"]: [requirement]}).remote())
        return ray.get(echoes[-1].emojize.remote())

    await asyncio.sleep(timing.SECONDS)
    await timing.measure_environment(start_and_emojize)


def run(suite):
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    try:
        suite()
    finally:
        ray.shutdown()


if __name__ == "__main__":
    run(lambda: asyncio.run({"calls": calls, "values": values, "environments": environments}[sys.argv[1]]()))
