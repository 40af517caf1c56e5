"""What runs in the workers. It imports little, as each of them pays for that."""

import os
import zlib

import trio

import actors
import runtime


class Unit(actors.Actor):
    @runtime.endpoint
    async def negate(self, number: int) -> int:
        return -number

    async def pid(self) -> int:
        return os.getpid()

    async def checksum(self, payload: object) -> int:
        return zlib.crc32(payload)


class Barrier(actors.Actor, concurrency=1_000_000):
    """Answers only once it has `size` calls, which proves that so many were in flight."""

    def __init__(self, size: int):
        self._size = size
        self._arrived = self._hanging = 0
        self._full = trio.Event()

    async def negate(self, number: int) -> int:
        full = self._full
        self._arrived += 1
        if self._arrived % self._size == 0:
            self._full = trio.Event()
            full.set()
        await full.wait()
        return -number

    async def hang(self) -> None:
        self._hanging += 1
        try:
            await trio.sleep_forever()
        finally:
            self._hanging -= 1

    async def wait_hanging(self, count: int) -> None:
        while self._hanging != count:  # noqa: ASYNC110
            await trio.sleep(0.02)


def negate(number: int) -> int:
    return -number
