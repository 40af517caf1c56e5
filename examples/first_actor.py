"""One actor class, run first in this process and then in a process of its own."""

import os
from collections.abc import AsyncIterator

import trio

import actors
import runtime


class Counter(actors.Actor):
    def __init__(self, start: int = 0) -> None:
        self._history = [start]

    async def add(self, by: int = 1) -> int:
        if by < 0:
            raise ValueError("a counter only goes up")
        self._history.append(self._history[-1] + by)
        return self._history[-1]

    @actors.stream
    async def history(self) -> AsyncIterator[int]:
        for value in list(self._history):
            yield value


async def use(counter: Counter) -> None:
    is_near = (await actors.info(counter)).pid == os.getpid()
    print("In this process:" if is_near else "In a worker process:")

    with trio.fail_after(5):  # Trio's timeouts and cancellation reach the actor, wherever it is.
        print("  10 + 5 =", await counter.add(5))
    try:
        await counter.add(-1)
    except ValueError as error:
        print("  refused:", error.args[0])
    async with counter.history() as values:
        print("  history:", [value async for value in values])


async def main() -> None:
    async with actors.open_supervisor() as supervisor:
        await use(await supervisor.spawn(Counter, 10))
    async with runtime.open_cluster() as cluster:
        await use(await cluster.spawn(Counter, 10))


# Workers import this file to find Counter, so the program needs the usual guard.
if __name__ == "__main__":
    trio.run(main)
