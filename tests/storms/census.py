"""The auditor's process: `python -m tests.storms.census JOURNAL AGENT_PID...`."""

import sys
from contextlib import suppress
from functools import partial

import psutil
import trio

import runtime
from tests.clusters import is_alive
from tests.simulation.history import Started, read
from tests.simulation.ledger import NAME
from tests.simulation.workload import take_census
from tests.storms.client import PACE
from tests.storms.cluster import workers_of


def find_running(journal, agents, status):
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
    # A keyed replica runs none of the workload's code until it has a key, so only the head knows its id.
    keyed = [
        each for deployment in status.deployments if deployment.name == NAME for each in deployment.replicas
    ]
    names = {each.pid: f"{each.id}.1" for each in keyed} | started
    return [names.get(pid, f"process {pid}.0") for pid in pids]


def _storm_of(process):
    return process.environ().get("RUNTIME_HOME", "?/").rpartition("/")[0]


async def main(journal, *agents):
    async with runtime.connect() as cluster:
        running = partial(find_running, journal, [int(pid) for pid in agents])
        await take_census(cluster, journal, PACE, len(agents), running)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
