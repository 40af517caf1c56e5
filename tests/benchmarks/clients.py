"""The clients with which every server is measured: wrk, aiohttp for WebSockets, and grpc.aio."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import grpc
import uvloop

from tests.benchmarks import echo_proto
from tests.benchmarks.on_asyncio import run_together
from tests.benchmarks.timing import (
    IN_FLIGHT,
    PAYLOADS,
    SECONDS,
    check,
    measure_latency,
    measure_throughput,
    report,
)

BYTES, JSON = "application/octet-stream", "application/json"

_SCRIPT = """
wrk.method = "POST"
wrk.body = io.open("{file}", "rb"):read("*a")
wrk.headers["Content-Type"] = "{content_type}"
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format("summary %d %d %d %d %d\\n", summary.requests, summary.duration,
    errors.status + errors.read + errors.write + errors.connect + errors.timeout,
    latency:percentile(50), latency:percentile(99)))
end
"""


def post(url, body, content_type):
    """The reply's JSON. A server that is still starting gets a minute."""
    request = urllib.request.Request(url, body, {"Content-Type": content_type})
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    give_up = time.monotonic() + 60
    while True:
        try:
            with without_proxy.open(request, timeout=60) as reply:
                return json.load(reply)
        except OSError:
            if time.monotonic() > give_up:
                raise
            time.sleep(1)


def run_wrk(url, body, connections, durations, content_type=BYTES, more_script=""):
    """Requests per second, and the p50 and p99 in milliseconds, of the last of several runs."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "body")).write_bytes(body)
        script = Path(folder, "post.lua")
        script.write_text(_SCRIPT.format(file=file, content_type=content_type) + more_script)
        for seconds in (max(1, round(each)) for each in durations):
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "-s", script, url]
            output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    requests, microseconds, errors, p50, p99 = map(int, re.search("^summary (.*)", output, re.M)[1].split())
    if errors:
        raise AssertionError(f"{errors} of {requests} requests to {url} failed")
    return requests / microseconds * 1e6, p50 / 1000, p99 / 1000


def measure_http_latency(row, url, body, content_type):
    _, p50, p99 = run_wrk(url, body, 1, [1, SECONDS] if SECONDS >= 1 else [1], content_type)
    report(f"{row}, p50 ms", p50)
    report(f"{row}, p99 ms", p99)


def measure_http_rate(row, url, body, content_type):
    # One long run: wrk abandons its requests when it stops, and a warm-up's would burden a slow server.
    report(f"{row}, per s", run_wrk(url, body, IN_FLIGHT, [3 * SECONDS], content_type)[0])


def measure_http(setting, url):
    for name, size in PAYLOADS.items() if setting == "default" else [("empty", 0)]:
        check(post(url, b"x" * size, BYTES), size)
        if setting == "default":
            measure_http_latency(f"HTTP, {name}", url, b"x" * size, BYTES)
    measure_http_rate(f"HTTP, max_ongoing {setting}", url, b"", BYTES)


def measure_json(url):
    check(post(url, b'""', JSON), 0)
    measure_http_latency("HTTP, empty", url, b'""', JSON)
    measure_http_rate("HTTP, max_ongoing default", url, b'""', JSON)


def measure_model(url):
    body = json.dumps("A man is playing a guitar on stage.").encode()
    vector = post(url, body, JSON)
    check((len(vector), round(sum(each**2 for each in vector), 3)), (384, 1))
    measure_http_latency("embedding over HTTP", url, body, JSON)
    measure_http_rate("embeddings over HTTP", url, body, JSON)


def measure_app(url):
    body = json.dumps({"text": "hello"}).encode()
    check(post(f"{url}/size", body, JSON), 5)
    measure_http_latency("FastAPI route", f"{url}/size", body, JSON)
    measure_http_rate("FastAPI route", f"{url}/size", body, JSON)
    uvloop.run(measure_echoes(f"{url}/echo"))


async def measure_echoes(url):
    """Each socket sends a message and waits for it to come back."""

    async def echo():
        socket = idle.pop()
        await socket.send_str("hello")
        reply = await socket.receive_str()
        idle.append(socket)
        return reply

    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
        AsyncExitStack() as stack,
    ):
        idle = [await stack.enter_async_context(session.ws_connect(url)) for _ in range(IN_FLIGHT)]
        await measure_latency("WebSocket echo", echo, "hello")
        await measure_throughput("WebSocket echoes", echo, "hello", run_together)


@asynccontextmanager
async def open_grpc_callers(address):
    """Yield a function that takes a payload's size, and returns an async function that sends one."""
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.unary_unary(
            echo_proto.PATH, echo_proto.Payload.SerializeToString, echo_proto.Size.FromString
        )

        def caller(size):
            payload = echo_proto.Payload(value=bytes(size))

            async def call():
                return (await method(payload, wait_for_ready=True, timeout=60)).value

            return call

        yield caller


async def measure_grpc(setting, address):
    async with open_grpc_callers(address) as caller:
        for name, size in PAYLOADS.items() if setting == "default" else ():
            await measure_latency(f"gRPC, {name}", caller(size), size)
        await measure_throughput(f"gRPC, max_ongoing {setting}", caller(0), 0, run_together)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["json", url]:
            measure_json(url)
        case ["app", url]:
            measure_app(url)
        case ["model", url]:
            measure_model(url)
        case [setting, url, *grpc_addresses]:
            measure_http(setting, url)
            for address in grpc_addresses:
                asyncio.run(measure_grpc(setting, address))
