"""One seed's run: a cluster, a workload and faults, all drawn from the seed."""

import random
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import trio

from runtime import Settings
from runtime.base._waiting import persistently
from runtime.head.storage import _store
from runtime.testing._world import open_world
from tests.simulation.caller import Pace
from tests.simulation.determinism import follows_a_fault, in_isolation, overhearing
from tests.simulation.faults import KINDS, KINDS_BY_ROLE, Faults
from tests.simulation.history import MEMORY, Crash, Event, GaveUp, clear_memory, read, record
from tests.simulation.site import Site
from tests.simulation.site_workload import ALL_ROLES, SiteClient
from tests.simulation.standby_faults import STANDBY_KINDS, StandbyFaults
from tests.simulation.standby_site import StandbySite
from tests.simulation.workload import seats_on_each_of, take_census

_BEAT = 0.25
PACE = Pace(_BEAT, patience=80 * _BEAT)
_SETTINGS = Settings(
    heartbeat_interval=_BEAT,
    silence_timeout=2 * _BEAT,
    handshake_timeout=2 * _BEAT,
    node_timeout=3 * _BEAT,
    unreachable_timeout=4 * _BEAT,
    lease_timeout=5 * _BEAT,
    restart_timeout=6 * _BEAT,
    head_timeout=6 * _BEAT,
    stall_timeout=6 * _BEAT,
    start_timeout=12 * _BEAT,
    store_timeout=4 * _BEAT,
    key_idle_timeout=2 * _BEAT,
    max_resident_keys=3,
    env_retry_timeout=6 * _BEAT,
    env_build_timeout=8 * _BEAT,
    scaling_events=False,
    access_log=False,
)
"""The limits in about their usual order, and each only a few heartbeats long."""
_STORM_SECONDS = 5 * _BEAT
_KEYED_SHARE = 0.35
"""The share of runs that are mostly about keyed actors, which have the most ways to go wrong."""
ALL_KINDS = sorted({*KINDS, *STANDBY_KINDS, *(kind for each in KINDS_BY_ROLE.values() for kind in each)})


def site_for(seed: int, fault: str | None = None) -> type[Site]:
    """Every third seed has standby heads, and so has a run whose only kind of fault needs them."""
    return StandbySite if seed % 3 == 2 or fault in STANDBY_KINDS else Site


def simulate(seed: int, script, folder: Path, daemons=Site) -> list[Event]:
    """The history of `script(cluster)`, which gets a cluster that has a head and no nodes."""

    async def main():
        async with open_world(seed, _record_crash) as world:
            world.links.default_delay = world.random.choice((0.001, 0.003, 0.01))
            cluster = daemons(world, _SETTINGS, folder)
            with patch.object(_store, "open_sqlite", getattr(cluster, "open_store", _store.open_sqlite)):
                await script(cluster)
            return read(MEMORY)

    clear_memory()
    with in_isolation() as clock:
        return trio.run(main, clock=clock)


def _record_crash(process, error):
    if not follows_a_fault(process, error):
        record(MEMORY, Crash(f"{process.name} exited: {''.join(traceback.format_exception(error))}"))


async def storm_and_calm(cluster: Site, roles=ALL_ROLES, kinds=None) -> None:
    world, draw = cluster.world, cluster.world.random
    hands = _deal_roles(draw, roles)
    dealt = [role for hand in hands for role in hand]
    cluster.has_ingresses = "http" in dealt
    nodes = draw.choice((1, 2, 2, 2, 3))
    for number in range(nodes):
        # Room for the most that a workload holds at once, though not on any one of several nodes.
        cluster.add_node(f"node{number}", 3 / nodes, seat=seats_on_each_of(nodes), GPU=int(number == 0))

    calm = trio.Event()

    async def be_a_client(hand, client_seed, process):
        async with cluster.connect(process) as connection:
            may_lose_lease = partial(faults.cut_off.__contains__, process.machine)
            arguments = connection, MEMORY, process.name, client_seed, PACE, calm, may_lose_lease
            await SiteClient(cluster, *arguments).play(hand)
            # A client that leaves while no head answers cannot have its actors stopped gracefully.
            await persistently(connection.status)

    has_standbys = isinstance(cluster, StandbySite)
    usual = KINDS | {kind: n for role in dealt for kind, n in KINDS_BY_ROLE.get(role, {}).items()}
    if has_standbys:
        # With no other faults, the checker excuses no restart and no death.
        usual = draw.choice((STANDBY_KINDS, STANDBY_KINDS | usual))
    kinds = kinds or usual
    clients = [
        world.start(f"client{number}", partial(be_a_client, hand, draw.getrandbits(32)))
        for number, hand in enumerate(hands)
    ]
    faults = (StandbyFaults if has_standbys else Faults)(cluster, clients)
    # A few kinds at a time, so that some runs have the same fault again and again.
    kinds = draw.choices(list(kinds), list(kinds.values()), k=draw.randint(2, 6))
    seconds = _STORM_SECONDS * (2 if has_standbys or {"keyed", "http", "envs"} & {*dealt} else 1)
    with overhearing(faults.overhear):
        async with trio.open_nursery() as storm:
            for _ in range(draw.randint(3, 7)):
                storm.start_soon(faults.inject, draw.choice(kinds), draw.uniform(0.1, seconds))
    calm.set()

    with trio.move_on_after(2 * PACE.patience):
        for client in clients:
            await client.wait()
    for client in clients:
        if client.alive:
            record(MEMORY, GaveUp(f"{client.name} could not finish and leave"))
    await audit(cluster)


async def audit(cluster: Site) -> None:
    world = cluster.world

    async def main(process):
        async with cluster.connect(process) as connection:
            await take_census(connection, MEMORY, PACE, len(cluster.nodes), lambda _: cluster.running())

    with trio.move_on_after(4 * PACE.patience):
        await world.start("auditor", main).wait()


def _deal_roles(draw: random.Random, roles) -> list[list[str]]:
    if "keyed" in roles and draw.random() < _KEYED_SHARE:
        hand = [
            "keyed",
            *draw.sample([each for each in roles if each != "keyed"] or ["teller"], draw.random() < 0.3),
        ]
        return [hand, ["teller"]] if draw.random() < 0.5 else [hand]
    roles = draw.sample(roles, min(len(roles), draw.choice((1, 2, 2, 3))))
    if draw.random() < 0.6:
        return [roles]
    shared = ["detached"] if "detached" in roles[1:] or len(roles) == 1 else []
    return [list(dict.fromkeys([roles[0], *shared])), roles[1:] or shared]


async def every_role(cluster: Site) -> None:
    """All that the workload does, briefly and with no faults."""
    cluster.has_ingresses = True
    cluster.add_node("node0", 8, seat=seats_on_each_of(1), GPU=1)
    calm = trio.Event()

    async def main(process):
        async with cluster.connect(process) as connection:
            await SiteClient(cluster, connection, MEMORY, process.name, 0, PACE, calm).play(ALL_ROLES)

    client = cluster.world.start("client0", main)
    await trio.sleep(3 * _BEAT)
    calm.set()
    with trio.move_on_after(2 * PACE.patience):
        await client.wait()
    await audit(cluster)
