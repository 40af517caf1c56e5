"""Showing what a slow command is waiting for."""

import shutil
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

import actors
from runtime.base._text import for_terminal, show_passing_line
from runtime.cli._output import obeys_escape_codes, say

_QUIET_SECONDS = 1.0
_TICK_SECONDS = 0.5
_LOG_SECONDS = 15.0
"""The interval between progress lines when stderr is not a terminal."""


@asynccontextmanager
async def progress(doing: str, detail: Callable[[], Awaitable[str]] | None = None) -> AsyncIterator[None]:
    """If the block is slow, show `doing`, the elapsed time and the latest `detail` on stderr."""
    began, latest = trio.current_time(), ""

    async def ask(detail: Callable[[], Awaitable[str]]) -> None:
        nonlocal latest
        while True:
            await trio.sleep(_QUIET_SECONDS)
            try:
                latest = await detail()
            except actors.ActorError:
                latest = "the head is not answering"

    def line() -> str:
        return f"{doing} ({trio.current_time() - began:.0f} s){latest and ': '}{latest}"

    async def redraw() -> None:
        await trio.sleep(_QUIET_SECONDS)
        try:
            while True:
                show_passing_line(for_terminal(line())[: shutil.get_terminal_size().columns - 1])
                await trio.sleep(_TICK_SECONDS)
        finally:
            show_passing_line("")

    async def log() -> None:
        while True:
            await trio.sleep(_LOG_SECONDS)
            say(line(), error=True)

    async with actors.open_background() as nursery:
        if detail is not None:
            nursery.start_soon(ask, detail)
        nursery.start_soon(redraw if obeys_escape_codes(sys.stderr) else log)
        yield


@contextmanager
def blocking_progress(doing: str) -> Iterator[None]:
    """Like `progress`, but outside Trio, for code that needs the main thread, as some imports do."""
    done = threading.Event()

    async def show() -> None:
        async with progress(doing):
            await trio.to_thread.run_sync(done.wait)

    thread = threading.Thread(target=trio.run, args=(show,), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
