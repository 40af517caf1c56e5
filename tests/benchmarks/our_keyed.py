"""Our side of the suites `keyed`, which has a peer, and `keys`, which has limits of its own."""

import os
import signal
import statistics
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import trio

import actors
import runtime
from tests.benchmarks.ours import run_together
from tests.benchmarks.timing import IN_FLIGHT, check, measure_from_outside, report

SHARE = float(os.environ.get("BENCHMARK_SHARE_OF_KEYS", "1"))
"""The tests use a small share of the keys that the rows name."""
RESIDENT, STORED = round(100_000 * SHARE), round(1_000_000 * SHARE)


@dataclass
class Tally:
    count: int = 0
    padding: bytes = b""


class Counter(actors.Actor, keyed=True):
    state: Tally

    @runtime.endpoint
    @actors.idempotent
    async def add(self, size: int) -> int:
        if not self.state.count:
            self.state.padding = os.urandom(size)
        self.state.count += 1
        return self.state.count

    async def pid(self) -> int:
        return os.getpid()

    async def watch_pauses(self, file: str) -> None:
        """From now on, keep the longest time for which this replica's loop has not run in `file`."""

        async def watch() -> None:
            longest = 0.0
            while True:
                began = time.perf_counter()
                await trio.sleep(0.005)
                if (pause := time.perf_counter() - began - 0.005) > longest:
                    with open(file, "a") as lines:
                        print(longest := pause, file=lines)

        trio.lowlevel.spawn_system_task(watch)


async def add_to_each(counters, numbers, expected):
    async def keep_adding():
        for number in remaining:
            check(await runtime.with_key(counters, f"key-{number}").add(0), expected)

    remaining = iter(numbers)
    await run_together([keep_adding] * IN_FLIGHT)


async def measure_turns(config=None):
    async with runtime.open_cluster(config=config) as cluster:
        await cluster.deploy(Counter, route="/Counter")
        await trio.to_thread.run_sync(partial(measure_from_outside, cluster.http_url, module="keyed_client"))


async def measure_resident_keys(folder):
    async with runtime.open_cluster(cpus=2) as cluster:
        counters = await cluster.deploy(Counter)
        first = runtime.with_key(counters, "key-0")
        replica = psutil.Process(await first.pid())
        await first.watch_pauses(str(pauses := folder / "pauses"))
        await add_to_each(counters, range(RESIDENT), 1)
        report("100,000 resident keys, replica's RSS MB", replica.memory_info().rss / 1e6)
        # Half of the keys now leave the replica.
        counters = await cluster.deploy(Counter, replicas=2)
        await add_to_each(counters, range(0, RESIDENT, 20), 2)
        report("100,000 resident keys, longest pause ms", 1000 * float(pauses.read_text().split()[-1]))


async def measure_killed_replicas():
    """The time from SIGKILL until every one of 100 keys has taken another turn."""
    async with runtime.open_cluster(cpus=2) as cluster:
        for replicas, row in (2, "one of two replicas"), (1, "the only replica"):
            counters = await cluster.deploy(Counter, name=f"killed-{replicas}", replicas=replicas)
            await add_to_each(counters, range(IN_FLIGHT), 1)
            pid = await runtime.with_key(counters, "key-0").pid()
            await trio.sleep(SHARE)
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            await add_to_each(counters, range(IN_FLIGHT), 2)
            report(f"{row} killed, ms until its keys answer", 1000 * (time.perf_counter() - began))


async def measure_starts(folder):
    """Each start is of a head and a node on a stopped cluster's files. The two stores take turns."""
    from tests.clusters import open_rig

    async def start(home, number):
        began = time.perf_counter()
        async with open_rig(home, {"CPU": 2}) as rig, rig.connect() as cluster:
            counters = await cluster.deploy(Counter)
            started = time.perf_counter()
            reply = await runtime.with_key(counters, f"key-{number}").add(0)
            times = started - began, time.perf_counter() - started
            await cluster.undeploy("Counter")
        return reply, times

    homes = {"no stored keys": (folder / "none", 1), "a million stored keys": (folder / "million", 2)}
    for home, _ in homes.values():
        await start(home, 0)
    copy_first_key(next((folder / "million").rglob("keys.sqlite")))
    times = {row: [] for row in homes}
    for number in range(1, STORED, STORED // 3 if SHARE == 1 else STORED):
        for row, (home, expected) in homes.items():
            reply, seconds = await start(home, number)
            check(reply, expected)
            times[row].append(seconds)
    for row, each in times.items():
        for name, seconds in zip(("start", "first call"), zip(*each, strict=True), strict=True):
            report(f"{name} with {row}, p50 ms", 1000 * statistics.median(seconds))


def copy_first_key(file):
    import sqlite3

    with closing(sqlite3.connect(file)) as store, store:
        store.execute(
            """WITH RECURSIVE numbers (number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM numbers LIMIT ?)
            INSERT INTO keyed_states SELECT deployment, CAST('key-' || number AS BLOB), state
            FROM numbers, (SELECT * FROM keyed_states LIMIT 1)""",
            [STORED - 1],
        )


async def main(suite, folder):
    if suite == "keys":
        await measure_resident_keys(folder)
        await measure_killed_replicas()
        await measure_starts(folder)
    elif os.environ.get("BENCHMARK_STORE") == "postgres":
        from tests.postgres import open_postgres

        with open_postgres(syncs=True) as postgres:
            check(postgres.sql("SELECT current_setting('fsync')::boolean"), [(True,)])
            (config := folder / "cluster.toml").write_text(f'[store]\nurl = "{postgres.new_store()}"\n')
            await measure_turns(config)
    else:
        await measure_turns()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        trio.run(main, sys.argv[1], Path(temporary))
