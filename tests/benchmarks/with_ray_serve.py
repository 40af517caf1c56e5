"""Ray Serve, with access logs off. Its mode comes from the variables that it is run with."""

import asyncio
import os
import sys
import time

from ray import serve
from starlette.responses import JSONResponse

from tests.benchmarks import echo_proto, timing
from tests.benchmarks.on_asyncio import run_together
from tests.benchmarks.with_ray import run

HTTP_PORT, GRPC_PORT = 8000, 9000  # free, since the network is this process's own
HTTP_URL = f"http://127.0.0.1:{HTTP_PORT}/"
QUIET = {"enable_access_log": False}
# HAProxy changes only the way in over HTTP.
HTTP_ONLY = os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"


@serve.deployment(logging_config=QUIET, ray_actor_options={"num_cpus": 0})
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


def start():
    serve.start(
        http_options={"host": "127.0.0.1", "port": HTTP_PORT},
        grpc_options={"port": GRPC_PORT, "grpc_servicer_functions": [f"{echo_proto.__name__}.add_to_server"]},
        logging_config=QUIET,
    )


def serving():
    start()
    # In tuned mode a router belongs to the loop that first used it, so there can be only one.
    asyncio.run(measure_serving())


async def measure_serving():
    for setting, options in ("default", {}), ("100", {"max_ongoing_requests": 100}):
        echo = await asyncio.to_thread(serve.run, ServedEcho.options(**options).bind())
        await asyncio.sleep(timing.SECONDS)
        if HTTP_ONLY:
            await asyncio.to_thread(timing.measure_from_outside, setting, HTTP_URL)
        else:
            await timing.measure_handle(setting, echo.size.remote, run_together)
            await asyncio.to_thread(timing.measure_from_outside, setting, HTTP_URL, f"127.0.0.1:{GRPC_PORT}")
    if not HTTP_ONLY:
        echo = await asyncio.to_thread(serve.run, ServedEcho.options(num_replicas=2).bind())
        await timing.measure_replacement(echo.pid.remote, run_together, asyncio.sleep)


def apps():
    from tests.benchmarks.web_app import make_app

    # The same room for requests as ours has by default.
    @serve.deployment(logging_config=QUIET, max_ongoing_requests=2 * timing.IN_FLIGHT)
    @serve.ingress(make_app)
    class WebApp:
        pass

    start()
    serve.run(WebApp.bind())
    time.sleep(timing.SECONDS)
    timing.measure_from_outside("app", HTTP_URL.removesuffix("/"))


def embedding():
    from tests.benchmarks.model import MAX_BATCH, MAX_WAIT, REPLICAS, Model

    @serve.deployment(logging_config=QUIET, num_replicas=REPLICAS, max_ongoing_requests=2 * MAX_BATCH)
    class Embedder:
        def __init__(self):
            self._model = Model()

        @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=MAX_WAIT)
        async def embed(self, sentences):
            return await asyncio.to_thread(self._model.embed, sentences)

        async def __call__(self, request):
            # A plain list would go through FastAPI's encoder, one float at a time.
            return JSONResponse(await self.embed(await request.json()))

    start()
    serve.run(Embedder.bind())
    timing.measure_from_outside("model", HTTP_URL)


if __name__ == "__main__":
    run({"serving": serving, "apps": apps, "embedding": embedding}[sys.argv[1]])
