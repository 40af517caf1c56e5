"""A client's process: `python -m tests.storms.client JOURNAL NAME SEED ROLE...`."""

import os
import sys

import trio

import actors
import runtime
from tests.simulation.caller import Pace
from tests.simulation.workload import Client

PACE = Pace(beat=1, patience=90)


async def main(journal, name, seed, *roles):
    calm = trio.Event()

    async def wait_for_calm():
        async with trio.lowlevel.FdStream(os.dup(0)) as stdin:
            await stdin.receive_some()
        calm.set()

    async with runtime.connect() as cluster, actors.open_background() as nursery:
        nursery.start_soon(wait_for_calm)
        await Client(cluster, journal, name, int(seed), PACE, calm).play(roles)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
