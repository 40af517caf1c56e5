"""A light workload under random faults: `python -m tests.storms.soak --help`."""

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
from tests.storms.database import open_database
from tests.storms.faults import describe_takeovers, kinds_for
from tests.storms.hosts import loopback_hosts, open_namespaces, why_no_namespaces
from tests.storms.levels import Gauge
from tests.storms.storm import audit, weather

_MUST_LAST = {"host0 head", "host0 node", "host1 node", "client0", "client1"}
_ONLY_EARLY = ("kill_head", "kill_leader")


def draw_faults(seed, kinds, seconds):
    """A head is killed only early on, as a new one would hide what the old one had leaked."""
    draw, began = random.Random(seed), trio.current_time()
    yield "kill_head"
    while (elapsed := trio.current_time() - began) < seconds:
        if (kind := draw.choice(kinds)) not in _ONLY_EARLY or elapsed < seconds / 5:
            yield kind


async def soak(hosts, database, folder, seed, seconds):
    """What is wrong, if anything."""
    gauge = Gauge()
    kinds, seen = kinds_for(hosts, database), {}
    async with open_real_cluster(hosts, folder, database) as cluster:
        async with actors.open_background() as nursery:
            nursery.start_soon(gauge.watch, cluster, min(2, seconds / 40))
            faults = await weather(cluster, seed, draw_faults(seed, kinds, seconds), longest_lull=8)
        if database:
            seen = (await cluster.ask_witness())["outcomes"]
            print("The witness's calls and requests:", seen)
            print(*describe_takeovers(faults.takeovers), sep="\n")
        history = await audit(cluster)

    print("Faults:", dict(Counter(event.kind for event in history if isinstance(event, Fault))))
    print("Operations:", dict(Counter(event.outcome for event in history if isinstance(event, Ended))))
    print("Incarnations:", sum(isinstance(event, Started) for event in history))
    print("Keyed turns committed:", sum(len(event.log) for event in history if isinstance(event, Stored)))
    levels = gauge.levels()
    print(*sorted(map(str, levels)), sep="\n")
    return [
        *map(str, check(history)),
        *(f"the witness had {count} of: {outcome}" for outcome, count in seen.items() if "wrong" in outcome),
        *(f"{level.name} grows" for level in levels if level.grows),
        *(f"{name} did not last" for name in _MUST_LAST - {level.name for level in levels}),
    ]


@click.command(help="Run a cluster under faults, then check its history, memory and descriptors.")
@click.option("--minutes", type=click.FloatRange(min=1), default=10, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--namespaces", is_flag=True, help="Give each host a network namespace, and add partitions.")
@click.option("--standby", is_flag=True, help="Use Postgres and two heads, and add HTTP traffic and a job.")
def main(minutes, seed, namespaces, standby):
    if namespaces and (reason := why_no_namespaces()):
        raise click.ClickException(reason)
    folder = Path(tempfile.mkdtemp(prefix="trio-actors-soak-"))
    print(f"The history and logs are in {folder}, and are kept if anything fails.", flush=True)
    with (
        open_namespaces(4) if namespaces else nullcontext(loopback_hosts(4)) as (*hosts, last),
        open_database(last) if standby else nullcontext() as database,
    ):
        problems = trio.run(soak, hosts, database, folder, seed, 60 * minutes)
    if problems:
        sys.exit("\n".join(problems))
    shutil.rmtree(folder)
    print("Every promise held, and every long-lived process stayed level.")


if __name__ == "__main__":
    main()
