"""Bare programs that do only the part of a row that we cannot avoid: `python -m tests.benchmarks.floors`."""

import mmap
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import msgpack
import psutil
import trio

from actors._transport.frames import Frames
from actors._transport.framing import ConnectionBroken
from runtime.base._platform import raise_descriptor_limit
from tests.benchmarks.__main__ import show
from tests.benchmarks.timing import IN_FLIGHT, check, time_calls, total
from tests.benchmarks.transports import stream_of, tcp_pair

_DEPENDENCIES = "trio, trio_websocket, msgpack, websockets.frames"
_IDLE_PROCESSES = f"""
import gc, os, sys, {_DEPENDENCIES}

async def idle():
    os.write(1, b"!")
    await trio.lowlevel.wait_readable(0)

gc.freeze()
children = []
while len(children) < int(sys.argv[1]) and (child := os.fork()):
    children.append(child)
trio.run(idle)
for child in children if len(children) == int(sys.argv[1]) else ():
    os.waitpid(child, 0)
"""


def sleep_until_woken():
    return trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.SUCCEEDED)  # noqa: ASYNC105


async def wake_each_other(seconds):
    """A call in one process wakes the actor's task, which wakes the caller's."""

    async def answer(task_status):
        task_status.started(trio.lowlevel.current_task())
        while True:
            await sleep_until_woken()
            trio.lowlevel.reschedule(caller)

    def call():
        trio.lowlevel.reschedule(callee)
        return sleep_until_woken()

    caller = trio.lowlevel.current_task()
    async with trio.open_nursery() as nursery:
        callee = await nursery.start(answer)
        durations = await time_calls(call, None, seconds)
        nursery.cancel_scope.cancel()
    return 1e6 * statistics.median(durations)


async def answer_frames(sock):
    frames = Frames(stream_of(sock), we_dialled=False)

    def answer():
        while frames.messages:
            calls = msgpack.unpackb(frames.messages.popleft())
            replies = [[key, msgpack.packb(len(*msgpack.unpackb(arguments)))] for key, arguments in calls]
            frames.put(msgpack.packb(replies))

    with suppress(ConnectionBroken):
        await frames.pump(answer, None)


async def call_in_bulk(sock, seconds):
    """A task for each caller, and msgpack for each argument and result, with no actor at the other end."""
    frames, waiting, unsent, results = Frames(stream_of(sock), we_dialled=True), {}, [], {}

    async def call():
        task = trio.lowlevel.current_task()
        waiting[key := id(task)] = task
        unsent.append([key, msgpack.packb([b""])])
        if len(unsent) == IN_FLIGHT // 4:
            frames.put(msgpack.packb(unsent))
            unsent.clear()
        await sleep_until_woken()
        return msgpack.unpackb(results.pop(key))

    def deliver():
        while frames.messages:
            for key, result in msgpack.unpackb(frames.messages.popleft()):
                results[key] = result
                trio.lowlevel.reschedule(waiting.pop(key))

    async def keep_calling():
        nonlocal count
        while True:
            check(await call(), 0)
            count += 1

    count = 0
    async with trio.open_nursery() as callers:
        for _ in range(IN_FLIGHT):
            callers.start_soon(keep_calling)
        with trio.move_on_after(seconds):
            await frames.pump(deliver, None)
        callers.cancel_scope.cancel()
    return count / seconds


def calls_in_bulk(seconds):
    near, far = tcp_pair()
    if not (pid := os.fork()):
        near.close()
        trio.run(answer_frames, far)
        os._exit(0)
    far.close()
    with near:
        rate = trio.run(call_in_bulk, near, seconds)
    os.waitpid(pid, 0)
    return rate


def fork_and_answer():
    """A new worker is a fork that runs Trio, and answers on a new connection."""

    async def answer():
        async with stream_of(listener.accept()[0]) as stream:
            await stream.send_all(await stream.receive_some())

    began = time.perf_counter()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if not (pid := os.fork()):
            trio.run(answer)
            os._exit(0)
        with socket.create_connection(listener.getsockname()) as connection:
            connection.sendall(b"?")
            check(connection.recv(1), b"?")
    seconds = time.perf_counter() - began
    os.waitpid(pid, 0)
    return 1000 * seconds


def import_in_series():
    """The caller imports Trio before it can start the daemons, which import all of our dependencies."""
    began = time.perf_counter()
    for modules in "trio", _DEPENDENCIES:
        subprocess.run([sys.executable, "-c", f"import os, {modules}; os._exit(0)"], check=True)
    return 1000 * (time.perf_counter() - began)


def total_of_shared(_):
    return total(shared)


def copy_and_total(size, repeats):
    """One copy into memory that is in use already, and twenty sums by a process for each core."""
    import numpy

    global shared
    array, shared, durations = numpy.ones(size), numpy.frombuffer(mmap.mmap(-1, 8 * size)), []
    with multiprocessing.get_context("fork").Pool() as pool:
        for _ in range(repeats + 1):
            began = time.perf_counter()
            shared[:] = array
            check(pool.map(total_of_shared, range(20), 1), [float(size)] * 20)
            durations.append(time.perf_counter() - began)
    return 1000 * statistics.median(durations[1:])


def idle_memory():
    """A caller, and an interpreter that forks into a head, a node and a worker. All only wait, in Trio."""
    with ExitStack() as stack:
        for forks in 0, 2:
            command = [sys.executable, "-c", _IDLE_PROCESSES, str(forks)]
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            check(stack.enter_context(process).stdout.read(forks + 1), b"!" * (forks + 1))
        return sum(each.memory_full_info().pss for each in psutil.Process().children(recursive=True)) / 1e6


async def lose_connections(count):
    """The CPU time for each of `count` connections that break together, if each has a task that reads it.

    A kill also needs a request to the head, which this leaves out.
    """

    async def read(sock, task_status):
        async with stream_of(sock) as stream:
            task_status.started()
            check(await stream.receive_some(), b"")

    async with trio.open_nursery() as nursery:
        with ExitStack() as far_ends:
            for near, far in (tcp_pair() for _ in range(count)):
                far_ends.enter_context(far)
                await nursery.start(read, near)
        began = time.process_time()
    return (time.process_time() - began) / count


async def wake_for_a_pulse(seconds):
    """An idle replica shows that its loop runs, as often as it does with the default settings."""
    began, began_cpu = time.perf_counter(), time.process_time()
    while time.perf_counter() < began + seconds:  # noqa: ASYNC110
        await trio.sleep(min(seconds, 1.5))
    return 1000 * (time.process_time() - began_cpu) / (time.perf_counter() - began)


def print_floors(floors):
    print("| Row | Floor |\n|---|---|")
    for row, floor in floors.items():
        print(f"| {row} | {show(floor)} |")


def main(seconds):
    repeats = max(1, round(5 * seconds))
    floors = {
        "in-process call, p50 µs": trio.run(wake_each_other, seconds),
        "actor calls, per s": calls_in_bulk(seconds),
        "new actor to first reply, p50 ms": statistics.median(fork_and_answer() for _ in range(repeats)),
        "nothing running to first reply, ms": statistics.median(import_in_series() for _ in range(repeats)),
        "share 200 MB with 20 tasks, p50 ms": copy_and_total(25_000_000, repeats),
        "idle cluster with one actor, PSS MB": idle_memory(),
        "an idle replica, each second: CPU, ms": trio.run(wake_for_a_pulse, 5 * seconds),
    }
    raise_descriptor_limit()
    for count in 50, 500:
        times = [trio.run(lose_connections, count) for _ in range(repeats)]
        floors[f"kill one of {count}: client CPU, ms"] = 1000 * statistics.median(times)
    print_floors(floors)


if __name__ == "__main__":
    main(float(*sys.argv[1:] or [2]))
