"""Timed loops that every contestant shares. Peers import this too."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from functools import partial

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


def check(reply, expected):
    if reply != expected:
        raise AssertionError(f"expected {expected!r:.200}, got {reply!r:.200}")


async def time_calls(call, expected, seconds=SECONDS):
    """How long each of a run of calls, at least one, took. Every reply is checked."""
    durations = []
    end = time.perf_counter() + seconds
    while (began := time.perf_counter()) < end or not durations:
        reply = await call()
        durations.append(time.perf_counter() - began)
        check(reply, expected)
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


async def measure_actor(start_echo, run_together, sleep, *, can_start_more=True):
    """`start_echo` starts an actor in a new process, and returns its method that measures a payload."""

    async def start_and_call():
        return await (await start_echo())(b"")

    size_of = await start_echo()
    check(await size_of(b""), 0)
    report("nothing running to first reply, ms", 1000 * (time.time() - float(os.environ["BENCHMARK_BEGAN"])))
    await sleep(2 * SECONDS)  # The rest of the cluster may still be starting.
    report("idle cluster with one actor, PSS MB", total_pss() / 1e6)
    await measure_latency("actor call", lambda: size_of(b""), 0)
    if run_together is not None:
        await measure_throughput("actor calls", lambda: size_of(b""), 0, run_together)
    await measure_arguments("argument", size_of)
    if can_start_more:
        await measure_starts("new actor to first reply", start_and_call, 0)


async def measure_arguments(row, size_of):
    for name, size in PAYLOADS.items():
        if size:
            await measure_latency(f"{name} {row}", partial(size_of, os.urandom(size)), size)


async def measure_starts(row, start_and_call, expected):
    """Five, since a peer may have a few processes ready."""
    durations = [(await time_calls(start_and_call, expected, 0))[0] for _ in range(5)]
    report(f"{row}, p50 ms", 1000 * statistics.median(durations))


async def measure_in_process(size_of):
    await time_calls(lambda: size_of(b""), 0, SECONDS / 4)
    report("in-process call, p50 µs", 1e6 * statistics.median(await time_calls(lambda: size_of(b""), 0)))


async def measure_stream(read_stream):
    """`read_stream` lists the numbers that an actor streams, up to its argument."""
    for seconds in SECONDS / 4, SECONDS:
        durations = await time_calls(lambda: read_stream(1000), list(range(1000)), seconds)
    report("streamed items, per s", 1000 * len(durations) / sum(durations))


async def measure_environment(start_and_emojize):
    """It starts an actor with the requirement that it is given, and returns that actor's `emojize()`."""
    start = partial(start_and_emojize, os.environ["BENCHMARK_WHEEL"])
    report("first start in an environment, ms", 1000 * (await time_calls(start, "👍", 0))[0])
    await measure_starts("repeated start in an environment", start, "👍")


def emojize():
    import emoji

    return emoji.emojize(":thumbs_up:")


def total_pss():
    """In bytes, of this process and all that it has started."""
    import psutil

    # As the first child of a namespace's shell we also count the daemons that have left us.
    processes = (
        psutil.process_iter() if os.getppid() == 1 else [psutil.Process(), *psutil.Process().children(True)]
    )
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


async def measure_handle(setting, size_of, run_together):
    if setting == "default":
        for name, size in PAYLOADS.items():
            payload = bytes(size)
            await measure_latency(f"handle, {name}", lambda payload=payload: size_of(payload), size)
    await measure_throughput(f"handle, max_ongoing {setting}", lambda: size_of(b""), 0, run_together)


def measure_from_outside(*arguments, module="clients"):
    """The same clients, in a process of their own, for every server."""
    python = os.environ.get("BENCHMARK_PYTHON", sys.executable)
    subprocess.run([python, "-m", f"tests.benchmarks.{module}", *arguments], check=True)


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
    if replaced_at is None:
        raise TimeoutError("no replacement answered")
    report("killed replica, ms until its replacement answers", 1000 * (replaced_at - killed_at))
    report("killed replica, failed calls", failures)
    return failures


def total(array):
    return float(array.sum())


def measure_sharing(share_and_total):
    """`share_and_total` shares an array, runs `total` on it in a number of tasks, and lists their results."""
    import numpy

    def run(array):
        began = time.perf_counter()
        results = share_and_total(array, 20)
        seconds = time.perf_counter() - began
        check(results, [float(len(array))] * 20)
        return seconds

    def watch_memory():
        while not finished.wait(0.02):
            levels.append(total_pss())

    for _ in range(3):  # The workers start, and import NumPy.
        run(numpy.ones(100_000))
    array, finished = numpy.ones(25_000_000), threading.Event()
    levels = [total_pss()]
    (watcher := threading.Thread(target=watch_memory)).start()
    try:
        run(array)
    finally:
        finished.set()
        watcher.join()
    report("share 200 MB with 20 tasks, added PSS MB", (max(levels) - levels[0]) / 1e6)
    durations = [run(array) for _ in range(max(1, round(2.5 * SECONDS)))]
    report("share 200 MB with 20 tasks, p50 ms", 1000 * statistics.median(durations))


def negate(number):
    return -number


def measure_tasks(negate_all):
    """`negate_all` runs a task for each item of a list, and returns their results in order."""
    items = list(range(1000))
    for seconds in SECONDS / 2, SECONDS:
        began, count = time.perf_counter(), 0
        while not count or time.perf_counter() < began + seconds:
            check(negate_all(items), [-each for each in items])
            count += len(items)
    report("tasks, per s", count / (time.perf_counter() - began))
