"""An actor that hands large values back."""

import os
import signal
from collections.abc import AsyncIterator
from typing import Any

import trio

import actors
import runtime


class Depot(actors.Actor, concurrency=8):
    def __init__(self):
        self._sizes = []

    async def echo(self, *args: Any, **kwargs: Any) -> Any:
        return args, kwargs

    @runtime.endpoint
    async def keep(self, data: bytes) -> bytes:
        self._sizes.append(len(data))
        return data

    async def sizes(self) -> list[int]:
        return self._sizes

    @actors.batched(max_size=3)
    async def each(self, items: list[Any]) -> list[Any]:
        return items

    @actors.stream
    async def count_up(self, array: Any, times: int) -> AsyncIterator[Any]:
        for _ in range(times):
            array += 1
            yield array

    async def die_replying(self, size: int) -> bytes:
        trio.lowlevel.current_trio_token().run_sync_soon(os.kill, os.getpid(), signal.SIGKILL)
        return bytes(size)
