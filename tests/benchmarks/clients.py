"""The HTTP client (wrk) and the gRPC client (grpc.aio) with which every server is measured."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import grpc

from tests.benchmarks import echo_proto
from tests.benchmarks.on_asyncio import run_together
from tests.benchmarks.timing import IN_FLIGHT, PAYLOADS, SECONDS, measure_latency, measure_throughput, report

_SCRIPT = """
wrk.method = "POST"
wrk.body = string.rep("x", {size})
wrk.headers["Content-Type"] = "application/octet-stream"
function done(summary, latency)
  local errors = summary.errors
  io.write(string.format("summary %d %d %d %d %d\\n", summary.requests, summary.duration,
    errors.status + errors.read + errors.write + errors.connect + errors.timeout,
    latency:percentile(50), latency:percentile(99)))
end
"""


def run_wrk(url, size, connections, durations):
    """Requests per second, and the p50 and p99 in milliseconds, of the last of several runs."""
    request = urllib.request.Request(url, b"x" * size, {"Content-Type": "application/octet-stream"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
        if json.load(reply) != size:
            raise AssertionError(f"{url} gave a wrong answer")
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "post.lua")).write_text(_SCRIPT.format(size=size))
        for seconds in (max(1, round(each)) for each in durations):
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=30", "-s", script, url]
            output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    requests, microseconds, errors, p50, p99 = map(int, re.search("^summary (.*)", output, re.M)[1].split())
    if errors:
        raise AssertionError(f"{errors} of {requests} requests to {url} failed")
    return requests / microseconds * 1e6, p50 / 1000, p99 / 1000


def measure_http(setting, url):
    for name, size in PAYLOADS.items() if setting == "default" else ():
        _, p50, p99 = run_wrk(url, size, 1, [1, SECONDS] if SECONDS >= 1 else [1])
        report(f"HTTP, {name}, p50 ms", p50)
        report(f"HTTP, {name}, p99 ms", p99)
    # One long run: wrk abandons its requests when it stops, and a warm-up's would burden a slow server.
    report(f"HTTP, max_ongoing {setting}, per s", run_wrk(url, 0, IN_FLIGHT, [5 * SECONDS])[0])


async def measure_grpc(setting, address):
    async with grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        method = channel.unary_unary(
            echo_proto.PATH, echo_proto.Payload.SerializeToString, echo_proto.Size.FromString
        )

        def caller(size):
            payload = echo_proto.Payload(value=bytes(size))

            async def call():
                return (await method(payload, wait_for_ready=True, timeout=60)).value

            return call

        for name, size in PAYLOADS.items() if setting == "default" else ():
            await measure_latency(f"gRPC, {name}", caller(size), size)
        await measure_throughput(f"gRPC, max_ongoing {setting}", caller(0), 0, run_together)


if __name__ == "__main__":
    setting, http_url, grpc_address = sys.argv[1:]
    measure_http(setting, http_url)
    asyncio.run(measure_grpc(setting, grpc_address))
