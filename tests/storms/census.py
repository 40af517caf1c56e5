"""The auditor's process: `python -m tests.storms.census JOURNAL AGENT_PID...`."""

import sys
from contextlib import suppress
from functools import partial

import psutil
import trio

import runtime
from tests.clusters import is_alive
from tests.simulation.history import Started, read
from tests.simulation.workload import take_census
from tests.storms.client import PACE
from tests.storms.cluster import workers_of


def find_running(journal, agents):
    """By the operating system's account: the agents' workers, and any that has outlived its agent."""
    started = {event.pid: event.worker for event in read(journal) if isinstance(event, Started)}
    pids = {worker.pid for agent in agents for worker in workers_of(agent)}
    for pid in started:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            # The number may have gone to another process since.
            if (
                process.name() in ("Scribe", "Parent")
                and is_alive(pid)
                and journal.startswith(_storm_of(process))
            ):
                pids.add(pid)
    return [started.get(pid, f"process {pid}.0") for pid in pids]


def _storm_of(process):
    return process.environ().get("RUNTIME_HOME", "?/").rpartition("/")[0]


async def main(journal, *agents):
    async with runtime.connect() as cluster:
        running = partial(find_running, journal, [int(pid) for pid in agents])
        await take_census(cluster, journal, PACE, len(agents), running)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
