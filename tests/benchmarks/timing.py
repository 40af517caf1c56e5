"""Timed loops that every contestant shares. Only the standard library, since peers import this too."""

import json
import os
import statistics
import subprocess
import sys
import time

SECONDS = float(os.environ.get("BENCHMARK_SECONDS", "2"))
IN_FLIGHT = 100
PAYLOADS = {"empty": 0, "1 MB": 10**6, "10 MB": 10**7}
MARK = "result: "


def report(row, value):
    print(MARK + json.dumps([row, value]), flush=True)


def report_latencies(row, seconds):
    ordered = sorted(seconds)
    report(f"{row}, p50 ms", 1000 * statistics.median(ordered))
    report(f"{row}, p99 ms", 1000 * ordered[int(0.99 * len(ordered))])


async def time_calls(call, expected, seconds=SECONDS):
    """How long each of a run of calls took. Every reply is checked."""
    durations = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end:
        reply = await call()
        durations.append(time.perf_counter() - began)
        if reply != expected:
            raise AssertionError(f"expected {expected!r}, got {reply!r}")
    return durations


async def measure_latency(row, call, expected):
    await time_calls(call, expected, SECONDS / 4)
    report_latencies(row, await time_calls(call, expected))


async def measure_throughput(row, call, expected, run_together):
    """`run_together` runs async functions at once, on the contestant's own loop, and lists their results."""
    for seconds in SECONDS / 4, SECONDS:
        began = time.perf_counter()
        runs = await run_together([lambda seconds=seconds: time_calls(call, expected, seconds)] * IN_FLIGHT)
    report(f"{row}, per s", sum(map(len, runs)) / (time.perf_counter() - began))


async def measure_handle(setting, size_of, run_together):
    if setting == "default":
        for name, size in PAYLOADS.items():
            payload = bytes(size)
            await measure_latency(f"handle, {name}", lambda payload=payload: size_of(payload), size)
    await measure_throughput(f"handle, max_ongoing {setting}", lambda: size_of(b""), 0, run_together)


def measure_from_outside(setting, http_url, grpc_address):
    """The same clients, in a process of their own, for every server."""
    python = os.environ.get("BENCHMARK_PYTHON", sys.executable)
    subprocess.run([python, "-m", "tests.benchmarks.clients", setting, http_url, grpc_address], check=True)


async def measure_replacement(pid_of, run_together, sleep):
    """SIGKILL one of two busy replicas, and wait for a third pid to answer."""
    seen, failures, killed_at, replaced_at = set(), 0, None, None
    give_up = time.perf_counter() + 90

    async def keep_calling():
        nonlocal failures, replaced_at
        while replaced_at is None and time.perf_counter() < give_up:
            try:
                seen.add(await pid_of())
            except Exception:
                failures += 1
                await sleep(0.01)
            if len(seen) == 3:
                replaced_at = replaced_at or time.perf_counter()

    async def kill():
        nonlocal killed_at
        await sleep(SECONDS)
        while len(seen) < 2 and time.perf_counter() < give_up:
            await sleep(0.01)
        killed_at = time.perf_counter()
        os.kill(min(seen), 9)

    await run_together([kill, *[keep_calling] * 8])
    report("killed replica, ms until its replacement answers", 1000 * (replaced_at - killed_at))
    report("killed replica, failed calls", failures)


def negate(number):
    return -number


def measure_tasks(negate_all):
    """`negate_all` runs a task for each item of a list, and returns their results in order."""
    items = list(range(1000))
    for seconds in SECONDS / 2, SECONDS:
        began, count = time.perf_counter(), 0
        while not count or time.perf_counter() < began + seconds:
            if negate_all(items) != [-each for each in items]:
                raise AssertionError("a wrong result")
            count += len(items)
    report("tasks, per s", count / (time.perf_counter() - began))
