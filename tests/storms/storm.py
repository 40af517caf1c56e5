"""The simulation's workload and checker, round real faults."""

import random
import sys

import trio

from tests.clusters import eventually
from tests.simulation.history import Began, Crash, Ended, GaveUp, read, record
from tests.simulation.workload import ROLES
from tests.storms.client import PACE
from tests.storms.faults import Faults


async def weather(cluster, seed, kinds, *, longest_lull=0.5):
    """Start a workload, and put it through each of `kinds` of fault in turn."""
    draw = random.Random(seed)
    for number, host in enumerate(cluster.hosts[-2:]):
        roles = {"detached": None, **dict.fromkeys(ROLES[number::2])}
        roles |= {} if "keyed" in roles else {"teller": None}
        await cluster.add_client(host, f"client{number}", draw.getrandbits(32), *roles)
    await eventually(lambda: _is_under_way(cluster), PACE.patience)
    if cluster.database:
        await cluster.add_witness(cluster.hosts[-1])

    faults = Faults(cluster, draw)
    for kind in kinds:
        await getattr(faults, kind)()
        await trio.sleep(draw.uniform(0, longest_lull))
    return faults


async def audit(cluster):
    """End the workload, and return the whole history."""
    if cluster.witness:
        await cluster.dismiss_witness()
    for client in cluster.clients.values():
        await client.stdin.aclose()
    with trio.move_on_after(2 * PACE.patience):
        for client in cluster.clients.values():
            await client.wait()
    for name, client in cluster.clients.items():
        if client.returncode is None:
            record(cluster.journal, GaveUp(f"{name} could not finish and leave"))
        elif client.returncode:
            record(cluster.journal, Crash(f"{name}: {(cluster.folder / f'{name}.log').read_text()[-2000:]}"))
    agents = [cluster.daemon(host, "node").pid for host in cluster.hosts]
    await cluster.run(cluster.hosts[0], sys.executable, "-m", "tests.storms.census", cluster.journal, *agents)
    for line in cluster.crashes():
        record(cluster.journal, Crash(line))
    return read(cluster.journal)


async def _is_under_way(cluster):
    await trio.sleep(0.2)
    history = read(cluster.journal)
    done = {event.op for event in history if isinstance(event, Ended) and event.outcome == "ok"}
    kinds = {event.kind for event in history if isinstance(event, Began) and event.op in done}
    return kinds >= {"spawn", "call", "task", "deploy", "turn"}
