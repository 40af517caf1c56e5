"""The floors of the rows for HTTP, gRPC and keyed turns: `python -m tests.benchmarks.serving_floors`."""

import asyncio
import statistics
import subprocess
import sys
import tempfile

from tests.benchmarks.clients import BYTES, open_grpc_callers, post, run_wrk
from tests.benchmarks.floors import print_floors
from tests.benchmarks.keyed_client import KEYS, run_turns
from tests.benchmarks.timing import IN_FLIGHT, check, time_calls


async def time_grpc(address, seconds):
    async with open_grpc_callers(address) as caller:
        await time_calls(caller(0), 0, seconds / 4)
        return 1000 * statistics.median(await time_calls(caller(0), 0, seconds))


def measure(url, grpc_address, seconds):
    check(post(url, b"four", BYTES), 4)
    return {
        "HTTP, empty, p50 ms": run_wrk(url, b"", 1, [seconds])[1],
        "HTTP, max_ongoing default, per s": run_wrk(url, b"", IN_FLIGHT, [seconds])[0],
        "gRPC, empty, p50 ms": asyncio.run(time_grpc(grpc_address, seconds)),
        "keyed turns, per s": run_turns(url, KEYS, 0, IN_FLIGHT, seconds)[0],
        "keyed turn, p50 ms": run_turns(url, 1, 0, 1, seconds)[1],
    }


def main(seconds):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.benchmarks.bare_server", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
            http_port, grpc_port = server.stdout.readline().split()
            print_floors(measure(f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}", seconds))


if __name__ == "__main__":
    main(float(*sys.argv[1:] or [2]))
