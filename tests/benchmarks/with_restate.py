"""Restate, which syncs its log before it answers, with a Python handler in one process of Granian."""

import json
import os
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack

import restate
from restate.serde import BytesSerde

from tests.benchmarks.timing import measure_from_outside

# The benchmark has a network of its own, so these ports are free.
INGRESS, ADMIN, HANDLERS = (f"http://127.0.0.1:{port}" for port in (8080, 9070, 9080))
SETTINGS = {
    "DO_NOT_TRACK": "1",
    "RESTATE_BIND_IP": "127.0.0.1",
    "RESTATE_LOG_FILTER": "error",
    # These spare it work on a small machine, and leave it as durable.
    "RESTATE_DEFAULT_NUM_PARTITIONS": "1",
    "RESTATE_DEFAULT_JOURNAL_RETENTION": "0s",
}

counter = restate.VirtualObject("Counter")


@counter.handler()
async def add(context: restate.ObjectContext, body: dict[str, int]) -> int:
    state = await context.get("state", serde=BytesSerde()) or bytes(8) + os.urandom(body["size"])
    count = int.from_bytes(state[:8]) + 1
    context.set("state", count.to_bytes(8) + state[8:], serde=BytesSerde())
    return count


app = restate.app([counter])


def register():
    body, headers = json.dumps({"uri": HANDLERS}).encode(), {"Content-Type": "application/json"}
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    give_up = time.monotonic() + 60
    while True:
        try:
            return without_proxy.open(urllib.request.Request(f"{ADMIN}/deployments", body, headers)).close()
        except OSError:
            if time.monotonic() > give_up:
                raise
            time.sleep(0.2)


def main():
    granian = [sys.executable, "-m", "granian", "--interface=asginl", "--http=2", "--port=9080"]
    with ExitStack() as stack:
        for command, folder in (
            ([os.environ["BENCHMARK_RESTATE"], "--no-logo"], os.environ["HOME"]),
            ([*granian, "--log-level=error", "tests.benchmarks.with_restate:app"], None),
        ):
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=os.environ | SETTINGS))
            stack.callback(process.terminate)
        register()
        measure_from_outside(INGRESS, module="keyed_client")


if __name__ == "__main__":
    main()
