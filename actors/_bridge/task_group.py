"""`open_background` on asyncio."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from actors._base.nurseries import lone_member, raise_as_is


class Background:
    """What `open_background` gives on asyncio."""

    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._tasks: set[asyncio.Task[Any]] = set()

    def start_soon(self, function: Callable[..., Any], *args: Any, name: object = None) -> None:
        task = self._group.create_task(function(*args), name=None if name is None else str(name))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


@asynccontextmanager
async def open_asyncio_background() -> AsyncIterator[Background]:
    try:
        async with asyncio.TaskGroup() as group:
            background = Background(group)
            yield background
            for task in background._tasks:
                task.cancel()
    except BaseExceptionGroup as failures:
        raise_as_is(lone_member(failures))
