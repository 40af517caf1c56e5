"""The checker of keyed actors finds each broken promise: in a history, and in a cluster that is sabotaged."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import trio

import actors
from tests.simulation.checker import check
from tests.simulation.history import (
    MEMORY,
    Asked,
    Early,
    Ended,
    Harmed,
    Plan,
    Ran,
    Saw,
    Stored,
    digest_of,
    read,
    record,
)
from tests.simulation.keyed_checker import check_keyed
from tests.simulation.keyed_workload import KeyedCaller
from tests.simulation.ledger import NAME, Ledger
from tests.simulation.sabotage import SABOTAGE
from tests.simulation.scenario import PACE, audit, simulate

A, B = (Asked(op, "ann", op, Plan()) for op in "ab")
READ = Asked("read", "ann")
TIMER = replace(A, plan=Plan(timers={"t": 1}))
PAY = replace(B, plan=Plan(payments=[("ann", 1), ("ann", 2)]))


def saw(op, *log):
    return Saw(op, len(log), digest_of(list(log), len(log)), wrote=op != "read")


def stored(*log):
    return Stored("ann", list(log), len(log))


@pytest.mark.parametrize(
    ("promise", "history"),
    [
        (None, [A, B, saw("b", "a", "b"), saw("a", "a"), READ, saw("read", "a", "b"), stored("a", "b")]),
        (None, [A, Ended("a", "error"), B, saw("b", "b"), stored("b", "a")]),
        (None, [TIMER, PAY, stored("a", "a timer t")]),
        ("converged", [A]),
        ("nothing acknowledged is lost", [A, B, saw("a", "b"), stored("b")]),
        ("turns are linearizable", [A, saw("a", "a"), READ, saw("read"), stored("a")]),
        ("turns are linearizable", [A, READ, saw("read", "a"), stored()]),
        ("turns are linearizable", [A, saw("a", "b", "a"), B, stored("b", "a")]),
        ("turns are linearizable", [A, READ, saw("read", "a"), saw("read"), stored("a")]),
        ("a turn commits once", [A, stored("a", "a")]),
        ("a turn is all or nothing", [A, replace(stored("a"), finished=0)]),
        ("a turn is all or nothing", [replace(A, plan=Plan(fails=True)), stored("a")]),
        ("a turn is all or nothing", [replace(A, plan=Plan(hangs=True)), stored("a")]),
        ("outcomes are true", [A, Ended("a", "error", may_have_run=False), stored("a")]),
        ("timers are kept", [TIMER, Early("a timer t", 0.5), stored("a", "a timer t")]),
        ("timers are kept", [TIMER, stored("a")]),
        ("timers are kept", [TIMER, stored("a timer t")]),
        (
            "timers are kept",
            [TIMER, replace(B, plan=Plan(timers={"t": None})), stored("a", "b", "a timer t")],
        ),
        (None, [PAY, stored("b", "b payment 0", "b payment 1")]),
        ("posts are kept", [PAY, stored("b", "b payment 1", "b payment 0")]),
        ("posts are kept", [PAY, stored("b", "b payment 0")]),
        ("posts are kept", [PAY, stored("b payment 0", "b payment 1")]),
        ("posts are kept", [A, replace(stored("a"), balance=1)]),
    ],
)
def test_a_history(promise, history):
    assert {found for found, _ in check_keyed(history)} == {promise} - {None}


def owner_in(cluster):
    worker = [event.worker for event in read(MEMORY) if isinstance(event, Ran)][-1]
    return next(each for each in cluster.world.workers() if each.worker == worker)


async def freeze_an_owner_in_mid_turn(cluster, write):
    async with actors.open_background() as nursery:
        nursery.start_soon(write, Plan(seconds=0.2))
        await trio.sleep(0.1)
        owner = owner_in(cluster)
        agent = cluster.nodes[owner.machine]
        record(MEMORY, Harmed(owner.machine, "cut off"))
        owner.pause()
        agent.pause()
        await trio.sleep(8 * PACE.beat)
        assert await write(Plan())
        # It can reach the store and nobody else, so it does not hear that it has been replaced.
        cluster.head.pause()
        owner.resume()
        await trio.sleep(PACE.beat)
        cluster.head.resume()
        agent.resume()


async def kill_an_owner_whose_store_is_slow(cluster, write):
    cluster.keys.process.pause()
    for _ in range(2):
        with trio.move_on_after(PACE.beat / 2):
            await write(Plan())
    record(MEMORY, Harmed(owner_in(cluster).worker, "killed"))
    owner_in(cluster).kill()
    cluster.keys.process.resume()


@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize(
    ("mechanism", "fault"),
    [("fence", freeze_an_owner_in_mid_turn), ("early_reply", kill_an_owner_whose_store_is_slow)],
)
def test_a_broken_mechanism_loses_an_acknowledged_turn(mechanism, fault, is_broken, tmp_path):
    async def script(cluster):
        async def main(process):
            async with cluster.connect(process) as connection:
                (calm := trio.Event()).set()
                caller = KeyedCaller(connection, MEMORY, process.name, 0, PACE, calm)
                deploy = lambda: connection.deploy(Ledger, MEMORY, "v1", name=NAME, wait_for_node=True)  # noqa: E731
                handle = await caller._control("deploy keyed", NAME, deploy)
                assert await caller._write(handle, "ann", "write", Plan())
                await fault(cluster, lambda plan: caller._write(handle, "ann", "write", plan))

        for name in "node0", "node1":
            cluster.add_node(name, 1)
        await cluster.world.start("client0", main).wait()
        await audit(cluster)

    with SABOTAGE[mechanism]() if is_broken else nullcontext():
        breaches = check(simulate(0, script, tmp_path))
    if is_broken:
        assert "nothing acknowledged is lost" in {breach.promise for breach in breaches}
    else:
        assert breaches == []
