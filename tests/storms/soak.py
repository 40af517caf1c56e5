"""A light workload under random faults: `python -m tests.storms.soak [--minutes N] [--namespaces]`."""

import random
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

import click
import trio

import actors
from tests.simulation.checker import check
from tests.simulation.history import Ended, Fault, Started, Stored
from tests.storms.cluster import open_real_cluster
from tests.storms.faults import PARTITIONS, SIGNALS
from tests.storms.hosts import loopback_hosts, open_namespaces, why_no_namespaces
from tests.storms.levels import Gauge
from tests.storms.storm import audit, weather

_MUST_LAST = {"host0 head", "host0 node", "host1 node", "client0", "client1"}


def draw_faults(seed, kinds, seconds):
    """The head is killed only early on, as a new one would hide what the old one had leaked."""
    draw, began = random.Random(seed), trio.current_time()
    yield "kill_head"
    while (elapsed := trio.current_time() - began) < seconds:
        if (kind := draw.choice(kinds)) != "kill_head" or elapsed < seconds / 5:
            yield kind


async def soak(hosts, folder, seed, seconds):
    """What is wrong, if anything."""
    gauge = Gauge()
    kinds = SIGNALS + (PARTITIONS if hosts[0].namespace else ())
    async with open_real_cluster(hosts, folder) as cluster:
        async with actors.open_background() as nursery:
            nursery.start_soon(gauge.watch, cluster, min(2, seconds / 40))
            await weather(cluster, seed, draw_faults(seed, kinds, seconds), longest_lull=8)
        history = await audit(cluster)

    print("Faults:", dict(Counter(event.kind for event in history if isinstance(event, Fault))))
    print("Operations:", dict(Counter(event.outcome for event in history if isinstance(event, Ended))))
    print("Incarnations:", sum(isinstance(event, Started) for event in history))
    print("Keyed turns committed:", sum(len(event.log) for event in history if isinstance(event, Stored)))
    levels = gauge.levels()
    print(*sorted(map(str, levels)), sep="\n")
    return [
        *map(str, check(history)),
        *(f"{level.name} grows" for level in levels if level.grows),
        *(f"{name} did not last" for name in _MUST_LAST - {level.name for level in levels}),
    ]


@click.command(help="Run a cluster under faults, then check its history, memory and descriptors.")
@click.option("--minutes", type=click.FloatRange(min=1), default=10, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--namespaces", is_flag=True, help="Give each host a network namespace, and add partitions.")
def main(minutes, seed, namespaces):
    if namespaces and (reason := why_no_namespaces()):
        raise click.ClickException(reason)
    folder = Path(tempfile.mkdtemp(prefix="trio-actors-soak-"))
    print(f"The history and logs are in {folder}, and are kept if anything fails.", flush=True)
    with open_namespaces(3) if namespaces else nullcontext(loopback_hosts(3)) as hosts:
        problems = trio.run(soak, hosts, folder, seed, 60 * minutes)
    if problems:
        sys.exit("\n".join(problems))
    shutil.rmtree(folder)
    print("Every promise held, and every long-lived process stayed level.")


if __name__ == "__main__":
    main()
