"""Taking from one process everything that could make two runs of a seed differ.

The hash seed is fixed before Python starts, by `tests.simulation.__main__`.
"""

import gc
import logging
import random
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from unittest.mock import patch

import trio
from trio._core import _run

import actors
from actors.wire import ActorHost, CallChannel
from runtime.client.code import _sources
from tests.simulation.history import MEMORY, Crash, record
from tests.simulation.shortcuts import JumpingClock, shortcuts


@contextmanager
def deterministic(seed: int) -> Iterator[trio.abc.Clock]:
    """Give the clock to one `trio.run` in the block."""
    clock = JumpingClock()
    seeds = random.Random(seed)
    seed_with = random.Random.seed

    def seed_from_ours(generator, value=None, version=2):
        seed_with(generator, seeds.getrandbits(64) if value is None else value, version)

    root = logging.getLogger()
    with ExitStack() as stack:
        for owner, name, value in [
            # Trio then sorts each batch of tasks before it shuffles them, as it does for Hypothesis.
            (_run, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
            (_run, "_r", random.Random(seed)),
            (random.Random, "seed", seed_from_ours),
            (ActorHost, "__init__", partialmethod(ActorHost.__init__, threads=False)),
            (trio.to_thread, "run_sync", _run_here),
            # All workers share this process's modules, so none needs code shipped to it.
            (_sources, "_ON_EVERY_WORKER", {*_sources._ON_EVERY_WORKER, "tests"}),
            (root, "handlers", [_CrashRecorder(logging.ERROR)]),
            *shortcuts(clock),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        # Otherwise weak tables would lose their entries at different moments.
        gc.disable()
        stack.callback(gc.enable)
        yield clock


async def _run_here(function, *args, **_):
    await trio.lowlevel.checkpoint()
    return function(*args)


class _CrashRecorder(logging.Handler):
    """A supervisor restarts an actor of the runtime's that crashes, which would hide the flaw."""

    def emit(self, entry):
        error = entry.exc_info and entry.exc_info[1]
        is_workloads = isinstance(error, ValueError) and str(error).startswith("asked to ")
        is_unclaimed = isinstance(error, actors.ActorError) and "no caller waiting" in entry.msg
        if error and not (is_workloads or is_unclaimed):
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
