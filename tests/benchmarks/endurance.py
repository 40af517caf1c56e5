"""Serving under kills, rollouts and overload: `python -m tests.benchmarks.endurance [SECONDS]`.

It exits with an error if a request fails that should not, or runs twice.
"""

import contextlib
import itertools
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import psutil
import trio

import actors
import runtime

WORK_SECONDS = 0.02


class Service(actors.Actor, concurrency=4):
    def __init__(self, log: Path, version: int = 0):
        if version < 0:
            raise RuntimeError("a bad version")
        self.log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    @actors.idempotent
    async def read(self) -> None:
        await trio.sleep(WORK_SECONDS)

    async def write(self, tag: int) -> None:
        os.write(self.log, b"%d\n" % tag)
        await trio.sleep(WORK_SECONDS)


@contextlib.asynccontextmanager
async def steady_load(service, tags):
    """Yields the outcomes of reads, as counts, and of writes, by tag."""
    reads, writes = Counter(), {}

    async def outcome_of(call):
        try:
            await call
        except actors.ActorError as error:
            return "may have run" if getattr(error, "may_have_run", False) else repr(error)
        return "ok"

    async def keep_calling():
        while True:
            outcome = await outcome_of(service.read())
            reads[outcome] += 1
            tag = next(tags)
            writes[tag] = await outcome_of(service.write(tag))

    async with actors.open_background() as nursery:
        for _ in range(16):
            nursery.start_soon(keep_calling)
        yield reads, writes


async def kills(cluster, log, tags, seconds):
    service = await cluster.deploy(Service, log, replicas=3)
    chance = random.Random(0)
    async with steady_load(service, tags) as (reads, writes):
        for _ in range(seconds):
            await trio.sleep(1)
            [deployment] = (await cluster.status()).deployments
            os.kill(chance.choice([each.pid for each in deployment.replicas if each.pid]), signal.SIGKILL)
    runs = Counter(map(int, log.read_text().split()))
    twice = sum(count > 1 for count in runs.values())
    print(
        f"{seconds} kills: idempotent {dict(reads)}; others {dict(Counter(writes.values()))}; "
        f"ran twice: {twice}"
    )
    assert set(reads) == {"ok"} and set(writes.values()) <= {"ok", "may have run"} and not twice
    assert all(tag in runs for tag, outcome in writes.items() if outcome == "ok")


async def rollouts(cluster, log, tags):
    service = await cluster.deploy(Service, log, replicas=3)
    async with steady_load(service, tags) as (reads, writes):
        await cluster.deploy(Service, log, 1, replicas=3)
        with contextlib.suppress(actors.SpawnFailed):
            await cluster.deploy(Service, log, -1, replicas=3)
            raise AssertionError("a bad version was accepted")
    outcomes = reads + Counter(writes.values())
    print(f"a rolling update and a failed one: {dict(outcomes)}")
    assert set(outcomes) == {"ok"}


async def overload(cluster, log, seconds):
    service = await cluster.deploy(Service, log, replicas=1, max_queued=32)
    [replica] = (await cluster.status()).deployments[0].replicas
    capacity = 4 / WORK_SECONDS
    served, refusals, memory = itertools.count(), Counter(), []

    async def request():
        began = time.perf_counter()
        try:
            await service.read()
            next(served)
        except actors.Overloaded:
            refusals[round(1000 * (time.perf_counter() - began), 2)] += 1

    async with trio.open_nursery() as nursery:
        began = trio.current_time()
        for tick in range(100 * seconds):
            await trio.sleep_until(began + tick / 100)
            for _ in range(round(5 * capacity / 100)):
                nursery.start_soon(request)
            if (tick + 1) % (25 * seconds) == 0:
                memory.append(
                    [psutil.Process(pid).memory_info().rss / 2**20 for pid in (os.getpid(), replica.pid)]
                )
    quantiles = statistics.quantiles(refusals.elements(), n=100)
    print(
        f"five times capacity for {seconds} s: {next(served)} served, {refusals.total()} refused "
        f"in {quantiles[49]:.2f} ms (p99 {quantiles[98]:.2f} ms)"
    )
    for name, sizes in zip(("caller", "replica"), zip(*memory, strict=True), strict=True):
        print(f"  {name} MiB at each quarter: {', '.join(f'{size:.1f}' for size in sizes)}")


async def main(seconds):
    logging.getLogger("runtime.serve").setLevel(logging.ERROR)
    tags = itertools.count()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ran")
        async with runtime.open_cluster() as cluster:
            for trial in (
                partial(kills, tags=tags, seconds=seconds),
                partial(rollouts, tags=tags),
                partial(overload, seconds=seconds),
            ):
                await trial(cluster, log)
                await cluster.undeploy("Service")


if __name__ == "__main__":
    trio.run(main, int(sys.argv[1]) if sys.argv[1:] else 60)
