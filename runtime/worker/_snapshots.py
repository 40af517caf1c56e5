"""Describing this worker to its node agent on a signal, which works even while the loop is blocked."""

import faulthandler
import signal
import zlib
from contextlib import suppress
from types import FrameType

from actors.wire import ActorHost, take_snapshot
from runtime.base._platform import STACK_DUMP_SIGNAL
from runtime.services._worker import SNAPSHOT_OFFSET, snapshot_codec


def answer_signals(memory: memoryview, actor_host: ActorHost) -> None:
    """In a worker's main thread."""
    area = memory[SNAPSHOT_OFFSET:]

    def write_snapshot(number: int, frame: FrameType | None) -> None:
        # An exception would come out of whatever code the signal interrupted.
        with suppress(Exception):
            data = zlib.compress(snapshot_codec().encode(take_snapshot(actor_host, interrupted=frame)))
            area[1 : 1 + len(data)] = data
            area[0] = (area[0] + 1) % 256

    # While it has no handler, the signal would end the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [STACK_DUMP_SIGNAL])
    faulthandler.unregister(STACK_DUMP_SIGNAL)
    signal.signal(STACK_DUMP_SIGNAL, write_snapshot)
    faulthandler.register(STACK_DUMP_SIGNAL, file=2, all_threads=True, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACK_DUMP_SIGNAL])
