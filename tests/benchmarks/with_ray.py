"""Ray and Ray Serve, with access logs off."""

import asyncio
import os
import sys
import time

import ray
from ray import serve

from tests.benchmarks import echo_proto, timing
from tests.benchmarks.on_asyncio import run_together

HTTP_PORT, GRPC_PORT = 8000, 9000  # free, since the network is this process's own


@ray.remote
class Echo:
    def size(self, payload):
        return len(payload)


@serve.deployment(logging_config={"enable_access_log": False}, ray_actor_options={"num_cpus": 0})
class ServedEcho:
    async def size(self, payload):
        return len(payload)

    async def __call__(self, request):
        return len(await request.body())

    async def Size(self, payload):
        from google.protobuf.wrappers_pb2 import Int64Value

        return Int64Value(value=len(payload.value))

    async def pid(self):
        await asyncio.sleep(0.01)
        return os.getpid()


def calls():
    echo = Echo.remote()
    ray.get(echo.size.remote(b""))
    time.sleep(timing.SECONDS)

    async def call_and_block():
        # For one call at a time, a blocking get is Ray's quickest way.
        return ray.get(echo.size.remote(b""))

    asyncio.run(timing.measure_latency("actor call", call_and_block, 0))
    count_calls(echo, timing.SECONDS / 4)
    timing.report("actor calls, per s", count_calls(echo, timing.SECONDS))


def count_calls(echo, seconds):
    """Replies are fetched fifty at a time, which is quicker in Ray than awaiting each."""
    half = timing.IN_FLIGHT // 2
    began, count = time.perf_counter(), 0
    older = [echo.size.remote(b"") for _ in range(half)]
    while time.perf_counter() < began + seconds:
        newer = [echo.size.remote(b"") for _ in range(half)]
        if ray.get(older) != [0] * half:
            raise AssertionError("a wrong reply")
        older, count = newer, count + half
    return count / (time.perf_counter() - began)


def tasks():
    negate = ray.remote(timing.negate)
    timing.measure_tasks(lambda items: ray.get([negate.remote(each) for each in items]))


def serving():
    serve.start(
        http_options={"host": "127.0.0.1", "port": HTTP_PORT},
        grpc_options={"port": GRPC_PORT, "grpc_servicer_functions": [f"{echo_proto.__name__}.add_to_server"]},
        logging_config={"enable_access_log": False},
    )
    # In tuned mode a router belongs to the loop that first used it, so there can be only one.
    asyncio.run(measure_serving())


async def measure_serving():
    for setting, options in ("default", {}), ("100", {"max_ongoing_requests": 100}):
        echo = await asyncio.to_thread(serve.run, ServedEcho.options(**options).bind())
        await asyncio.sleep(timing.SECONDS)
        await timing.measure_handle(setting, echo.size.remote, run_together)
        http_url, grpc_address = f"http://127.0.0.1:{HTTP_PORT}/", f"127.0.0.1:{GRPC_PORT}"
        await asyncio.to_thread(timing.measure_from_outside, setting, http_url, grpc_address)
    echo = await asyncio.to_thread(serve.run, ServedEcho.options(num_replicas=2).bind())
    await timing.measure_replacement(echo.pid.remote, run_together, asyncio.sleep)


if __name__ == "__main__":
    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    try:
        {"calls": calls, "serving": serving, "tasks": tasks}[sys.argv[1]]()
    finally:
        ray.shutdown()
