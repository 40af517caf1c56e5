"""Scheduler turns and system calls for each actor call: `python -m tests.benchmarks.counts`.

It needs `strace`, and leave to trace processes that are not its children.
"""

import os
import re
import signal
import subprocess
import tempfile
from collections import Counter
from contextlib import asynccontextmanager

import trio

import actors
import runtime
from tests.benchmarks.timing import IN_FLIGHT, check


class TurnCounter(trio.abc.Instrument):
    """A turn is one pass of Trio's loop: a look at the sockets, then a step of each task that is ready."""

    turns = 0

    def before_io_wait(self, timeout):
        self.turns += 1

    def __enter__(self):
        trio.lowlevel.add_instrument(self)
        return self

    def __exit__(self, *_):
        trio.lowlevel.remove_instrument(self)


class Callee(actors.Actor):
    async def nothing(self) -> int:
        return 0

    async def begin_counting(self) -> None:
        self.counter = TurnCounter().__enter__()

    async def end_counting(self) -> int:
        self.counter.__exit__()
        return self.counter.turns


async def make_calls(callee, calls, at_once):
    async def keep_calling():
        for _ in range(calls // at_once):
            check(await callee.nothing(), 0)

    async with trio.open_nursery() as nursery:
        for _ in range(at_once):
            nursery.start_soon(keep_calling)


async def count_turns(callee, calls, at_once):
    """The caller's and the callee's, for each call."""
    await callee.begin_counting()
    with TurnCounter() as counter:
        await make_calls(callee, calls, at_once)
    return counter.turns / calls, await callee.end_counting() / calls


@asynccontextmanager
async def tracing(pid):
    """Gives a count of each system call, which is filled in when the block ends."""
    counts = Counter()
    with tempfile.NamedTemporaryFile("r") as report:
        command = ["strace", "-c", "-U", "calls,name", "-o", report.name, "-p", str(pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            if "attached" not in (greeting := strace.stderr.readline()):
                raise RuntimeError(greeting)
            try:
                yield counts
            finally:
                strace.send_signal(signal.SIGINT)
        counts.update({name: int(n) for n, name in re.findall(r"^ *(\d+) (\w+)$", report.read(), re.M)})


async def main(calls=3000):
    print("| For each call | Turns | System calls |\n|---|---|---|")
    async with runtime.open_cluster() as cluster:
        callee = await cluster.spawn(Callee)
        pid = (await actors.info(callee)).pid
        for how, at_once in ("one at a time", 1), (f"{IN_FLIGHT} in flight", IN_FLIGHT):
            turns = await count_turns(callee, calls, at_once)
            async with tracing(os.getpid()) as here, tracing(pid) as there:
                await make_calls(callee, calls, at_once)
            for side, count, made in zip(("Caller", "Callee"), turns, (here, there), strict=True):
                total = made.pop("total")
                parts = ", ".join(f"{n / calls:.2g} `{name}`" for name, n in made.items() if n > total / 50)
                print(f"| {side}, {how} | {count:.2g} | {total / calls:.2g}: {parts} |")


if __name__ == "__main__":
    trio.run(main)
