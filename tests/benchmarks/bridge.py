"""Processor time for one small in-process call, from and to each kind of code."""

import asyncio
import time

import trio

import actors

CALLS = 2000
ROUNDS = 3


class OnTrio(actors.Actor):
    async def echo(self, number: int) -> int:
        return number

    async def time_calls(self, callee: "OnTrio") -> float:
        return await time_calls(callee)


class OnAsyncio(OnTrio, loop="asyncio"):
    pass


async def time_calls(callee):
    start = time.process_time()
    for number in range(CALLS):
        await callee.echo(number)
    return time.process_time() - start


def time_synchronous_calls(callee):
    start = time.process_time()
    for number in range(CALLS):
        callee.echo(number)
    return time.process_time() - start


async def between_actors(caller, callee):
    async with actors.open_supervisor() as supervisor:
        return await (await supervisor.spawn(caller)).time_calls(await supervisor.spawn(callee))


async def from_asyncio():
    async with actors.open_supervisor() as supervisor:
        return await time_calls(await supervisor.spawn(OnTrio))


def from_a_script():
    with actors.sync.open_supervisor() as supervisor:
        return time_synchronous_calls(supervisor.spawn(OnTrio))


CASES = {
    "Trio | Trio": lambda: trio.run(between_actors, OnTrio, OnTrio),
    "Trio | An asyncio actor": lambda: trio.run(between_actors, OnTrio, OnAsyncio),
    "An asyncio actor | Trio": lambda: trio.run(between_actors, OnAsyncio, OnTrio),
    "An asyncio program | Trio": lambda: asyncio.run(from_asyncio()),
    "A synchronous script | Trio": from_a_script,
}

if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"| {name} | {min(case() for _ in range(ROUNDS)) / CALLS * 1e6:.0f} |")
