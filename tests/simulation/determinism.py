"""What a run of the simulation does to its whole process, for speed and to notice crashes.

The hash seed is fixed before Python starts, by `tests.simulation.__main__`.
"""

import gc
import logging
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from unittest.mock import patch

import trio

import actors
from actors._local import duplex, incoming, mailbox
from actors.wire import ActorHost, CallChannel
from runtime.client import _console
from runtime.testing._machines import current_process
from tests.simulation import ports, subprocesses
from tests.simulation.history import MEMORY, Crash, record
from tests.simulation.shortcuts import JumpingClock, shortcuts


@contextmanager
def in_isolation() -> Iterator[trio.abc.Clock]:
    """Give the clock to one `trio.run` in the block."""
    clock = JumpingClock()
    with ExitStack() as stack:
        for owner, name, value in [
            # That clock cannot wait for a thread.
            (ActorHost, "__init__", partialmethod(ActorHost.__init__, threads=False)),
            (trio.to_thread, "run_sync", _run_here),
            (logging.getLogger(), "handlers", [_CrashRecorder(logging.ERROR)]),
            (_console, "print", lambda *_, **__: None),
            # A call that has waited for long reports it in a message of its own, so real time must not count.
            *((each, "perf_counter", clock.current_time) for each in (incoming, mailbox, duplex)),
            *shortcuts(clock),
            *ports.stand_ins(clock),
            *subprocesses.stand_ins(),
        ]:
            stack.enter_context(patch.object(owner, name, value, create=name == "print"))
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        # Otherwise weak tables would lose their entries at different moments.
        gc.disable()
        stack.callback(gc.enable)
        yield clock


async def _run_here(function, *args, **_):
    await trio.lowlevel.checkpoint()
    return function(*args)


def follows_a_fault(process, error) -> bool:
    """When a fault kills one actor of a process, whatever is waiting for that actor fails too."""
    kinds = actors.ActorDied | actors.ActorUnreachable | actors.SpawnFailed
    while isinstance(error, actors.RemoteError):
        error = error.__cause__
    if isinstance(error, ExceptionGroup):
        return all(follows_a_fault(process, each) for each in error.exceptions)
    is_consequence = isinstance(error, kinds)
    return is_consequence and hasattr(process, "lost_an_actor")


class _CrashRecorder(logging.Handler):
    """A supervisor restarts an actor of the runtime's that crashes, which would hide the flaw."""

    def emit(self, entry):
        error = entry.exc_info and entry.exc_info[1]
        is_workloads = isinstance(error, ValueError) and str(error).startswith("asked to ")
        is_unclaimed = isinstance(error, actors.ActorError) and "no caller waiting" in entry.msg
        if error and not (is_workloads or is_unclaimed or follows_a_fault(current_process.get(), error)):
            record(MEMORY, Crash(f"{entry.getMessage()}: {''.join(traceback.format_exception(error))}"))


@contextmanager
def overhearing(listener) -> Iterator[None]:
    """Call `listener` with the arguments of each `Channel.send`, once the message is queued."""
    send = CallChannel.send

    def send_and_tell(*args):
        sent = send(*args)
        listener(*args)
        return sent

    with patch.object(CallChannel, "send", send_and_tell):
        yield
