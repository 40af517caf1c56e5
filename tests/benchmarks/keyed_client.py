"""The client with which every server of keyed actors is measured.

A server answers `POST /Counter/KEY/add` with the key's count, after adding one to it on disk. The body gives
the `size` of the bytes to store beside the count.
"""

import asyncio
import sys

import aiohttp

from tests.benchmarks.clients import JSON, post, run_wrk
from tests.benchmarks.timing import IN_FLIGHT, SECONDS, report

KEYS = 1000
STATES = {"": 0, ", 100 KB state": 100_000, ", 5 MB state": 5_000_000}

_IN_ROTATION = """
local sent = 0
function request()
  sent = sent + 1
  return wrk.format(nil, "/Counter/{prefix}" .. sent % {keys} .. "/add")
end
"""


async def add_to_each(url, prefix, keys, size):
    """The sum of the counts."""

    async def add(number):
        async with session.post(f"{url}/Counter/{prefix}{number}/add", json={"size": size}) as reply:
            return await reply.json()

    connector = aiohttp.TCPConnector(limit=IN_FLIGHT)
    async with aiohttp.ClientSession(connector=connector, raise_for_status=True) as session:
        return sum(await asyncio.gather(*map(add, range(keys))))


def run_turns(url, keys, size, connections, seconds):
    """As `run_wrk`, which fails if any reply does. The keys' counts must have risen with the replies."""
    prefix, seconds = f"{keys}-{size}-", max(1, round(seconds))
    before = asyncio.run(add_to_each(url, prefix, keys, size))
    rotation = _IN_ROTATION.format(prefix=prefix, keys=keys)
    figures = run_wrk(url, b'{"size": %d}' % size, connections, [seconds], JSON, rotation)
    counted = asyncio.run(add_to_each(url, prefix, keys, size)) - before - keys
    # wrk runs a little longer than it is asked to, so this is a lower bound on its replies.
    if counted < (replies := int(figures[0] * seconds)):
        raise AssertionError(f"{replies} turns were answered, and {counted} were counted")
    return figures


def measure(url):
    post(f"{url}/Counter/first/add", b'{"size": 0}', JSON)
    report("keyed turns, per s", run_turns(url, KEYS, 0, IN_FLIGHT, 2 * SECONDS)[0])
    for name, size in STATES.items():
        _, p50, p99 = run_turns(url, 1, size, 1, SECONDS)
        report(f"keyed turn{name}, p50 ms", p50)
        report(f"keyed turn{name}, p99 ms", p99)


if __name__ == "__main__":
    measure(sys.argv[1])
