"""Running a command under Trio, with signals turned into cancellation so that it cleans up."""

import signal
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TypeVarTuple

import trio

import actors
from runtime.cli._interrupted import Interrupted

Args = TypeVarTuple("Args")


class _Signals:
    def __init__(self) -> None:
        self.waiters = trio.lowlevel.ParkingLot()
        self.latest = 0


_signals: ContextVar[_Signals] = ContextVar("signals")


def run(command: Callable[[*Args], Awaitable[None]], *args: *Args) -> None:
    """Run `command`. A signal cancels it and raises `Interrupted`, unless it is in `wait_for_signal`."""
    trio.run(_run, lambda: command(*args))


async def wait_for_signal() -> int:
    """Wait for a signal, which then does not cancel the command, and return its number."""
    signals = _signals.get()
    await signals.waiters.park()
    return signals.latest


async def _run(command: Callable[[], Awaitable[None]]) -> None:
    _signals.set(seen := _Signals())
    scope = trio.CancelScope()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    hangup = () if under_nohup else (signal.SIGHUP,)

    async def watch() -> None:
        async for number in signals:
            seen.latest = number
            if not seen.waiters.unpark_all():
                scope.cancel()

    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
        async with actors.open_background() as nursery:
            nursery.start_soon(watch)
            with scope:
                await command()
    if scope.cancelled_caught:
        raise Interrupted(seen.latest)
