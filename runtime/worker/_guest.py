"""Running Trio as a guest on uvloop, so that asyncio servers share its thread."""

import asyncio
from collections.abc import Awaitable, Callable

import outcome
import trio
import uvloop


def run_as_guest(main: Callable[[], Awaitable[None]]) -> None:
    async def host() -> None:
        loop = asyncio.get_running_loop()
        done: asyncio.Future[outcome.Outcome[None]] = loop.create_future()
        trio.lowlevel.start_guest_run(
            main,
            run_sync_soon_threadsafe=loop.call_soon_threadsafe,
            run_sync_soon_not_threadsafe=loop.call_soon,
            done_callback=done.set_result,
            host_uses_signal_set_wakeup_fd=True,
        )
        (await done).unwrap()

    uvloop.run(host())
