"""Keyed actors through crashes of real processes, on each store."""

import os
import signal
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import outcome
import psutil
import pytest
import trio

import actors
import runtime
from runtime import with_key
from tests.clusters import eventually, open_rig, sigkill

NODE = {"CPU": 4}


@dataclass
class Book:
    entries: list[str] = field(default_factory=list)


@dataclass
class TitledBook:
    entries: list[str] = field(default_factory=list)
    title: str = ""


class Ledger(actors.Actor, keyed=True):
    state: Book

    async def add(self, entry: str) -> int:
        self.state.entries.append(entry)
        return len(self.state.entries)

    async def add_when(self, entry: str, gate: Path) -> int:
        """Leaves a file as it begins, and waits for the gate."""
        gate.with_suffix(f".{os.getpid()}").touch()
        while not gate.exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
        return await self.add(entry)

    async def add_and_die_after_the_commit(self, entry: str) -> int:
        from runtime.worker.keyed._key import Key

        Key.note_commit = lambda *_: sigkill(os.getpid())
        return await self.add(entry)

    async def add_later(self, seconds: float, entry: str, gate: Path) -> None:
        actors.set_timer(entry, seconds, self.add_when, entry, gate)

    @actors.readonly
    async def read(self) -> tuple[list[str], int]:
        return self.state.entries, os.getpid()


class TitledLedger(Ledger):
    state: TitledBook

    async def entitle(self, title: str) -> str:
        old, self.state.title = self.state.title, title
        return old


def began(gate):
    return list(gate.parent.glob(f"{gate.name}.*"))


async def entries_of(ledger):
    return (await ledger.read())[0]


async def test_a_frozen_owner_and_one_that_dies_before_its_reply(tmp_path, store_url, no_leaks):
    gate, results = tmp_path / "gate", []
    settings = {"heartbeat_interval": 0.2, "silence_timeout": 1.5, "node_timeout": 60}
    async with (
        open_rig(tmp_path / "home", NODE, NODE, store=store_url, **settings) as rig,
        rig.connect() as cluster,
    ):
        ledger = with_key(await cluster.deploy(Ledger, replicas=2), "a")
        assert await ledger.add_and_die_after_the_commit("once") == 1

        async def has_settled():
            return [each.state for each in (await cluster.status()).deployments[0].replicas] == [
                "running"
            ] * 2

        await eventually(has_settled)

        async def add_in_mid_turn():
            results.append(await outcome.acapture(ledger.add_when, "stale", gate))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(add_in_mid_turn)
            [mark] = await eventually(lambda: began(gate))
            owner = psutil.Process(int(mark.suffix[1:]))
            # With its node agent, or the head would kill a replica that it finds stalled.
            frozen = [
                owner,
                *(each for each in owner.parents() if each.pid in {node.pid for node in rig.nodes}),
            ]
            try:
                for each in frozen:
                    each.suspend()

                async def has_moved():
                    with trio.move_on_after(0.3):
                        return (await ledger.read())[1] != owner.pid

                await eventually(has_moved)
                assert await ledger.add("fresh") == 2
                gate.touch()
            finally:
                for each in frozen:
                    each.resume()
        assert type(results[0].error) is actors.ActorUnreachable
        assert (await ledger.add("last"), await entries_of(ledger)) == (3, ["once", "fresh", "last"])


async def test_timers_and_fields_outlive_a_stop_and_deploys(tmp_path, store_url, no_leaks):
    gate, home = tmp_path / "gate", tmp_path / "home"
    async with open_rig(home, NODE, store=store_url) as rig, rig.connect() as cluster:
        ledger = with_key(await cluster.deploy(Ledger, name="ledger"), "a")
        await ledger.add_later(1, "timer", gate)
        due = trio.current_time() + 1
        await cluster.undeploy("ledger")
    await trio.sleep_until(due)
    assert not began(gate)
    async with open_rig(home, NODE, store=store_url) as rig, rig.connect() as cluster:
        await cluster.deploy(Ledger, name="ledger")
        await eventually(lambda: began(gate))

        async def finish_the_handler_in_the_drain():
            async def is_draining():
                return "draining" in [each.state for each in (await cluster.status()).deployments[0].replicas]

            await eventually(is_draining)
            gate.touch()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(finish_the_handler_in_the_drain)
            ledger = with_key(await cluster.deploy(TitledLedger, name="ledger"), "a")
        assert (await entries_of(ledger), len(began(gate))) == (["timer"], 1)
        await ledger.entitle("kept")
        await cluster.rollback("ledger")
        with pytest.raises(actors.UnknownMethod):
            await ledger.entitle("the old version has no titles")
        await ledger.add("by the old version")
        await cluster.deploy(TitledLedger, name="ledger")
        assert (await ledger.entitle(""), await entries_of(ledger)) == (
            "kept",
            ["timer", "by the old version"],
        )


@asynccontextmanager
async def under_load(ledgers):
    """Each key must end with exactly the entries that were acknowledged. Yields a wait for more of them."""
    acknowledged, is_over = {f"key {number}": [] for number in range(16)}, False

    async def write(key, entries):
        while not is_over:
            entry = str(len(entries))
            with actors.use_idempotency_key(entry), suppress(runtime.StoreUnavailable):
                assert await with_key(ledgers, key).add(entry) == len(entries) + 1
                entries.append(entry)
            await trio.sleep(0.01)

    async def progress():
        before = {key: len(each) for key, each in acknowledged.items()}
        await eventually(lambda: all(len(acknowledged[key]) > count + 2 for key, count in before.items()))

    async with trio.open_nursery() as nursery:
        for item in acknowledged.items():
            nursery.start_soon(write, *item)
        await progress()
        yield progress
        await progress()
        is_over = True
    assert {key: await entries_of(with_key(ledgers, key)) for key in acknowledged} == acknowledged


async def test_nodes_come_and_go_and_the_store_restarts_under_load(tmp_path, store_url, request, no_leaks):
    async with open_rig(tmp_path, NODE, store=store_url) as rig, rig.connect() as cluster:
        ledgers = await cluster.deploy(Ledger, name="ledger")
        async with under_load(ledgers) as progress:
            await rig.add_node(NODE)
            await cluster.deploy(Ledger, name="ledger", replicas=3)
            await progress()
            rig.nodes[0].send_signal(signal.SIGTERM)
            await rig.nodes[0].wait()
            await progress()
            if store_url:
                await trio.to_thread.run_sync(request.getfixturevalue("postgres").restart)
            else:
                sigkill((await cluster.status()).head.store_pid)
