"""Inspecting a worker whose event loop does not answer.

One signal has two effects there. faulthandler writes each thread's stack to stderr at once, whoever holds
the GIL. Then, if the main thread gets back to Python, a handler puts a whole snapshot in shared memory.
"""

import linecache
import re
import zlib
from contextlib import suppress
from dataclasses import replace

import trio

from actors import EncodingError
from actors.wire import ProcessSnapshot, StackFrame, ThreadStack, is_users_file
from runtime.node._output import Output
from runtime.node.fork._process import ForkedProcess
from runtime.services._worker import SNAPSHOT_OFFSET, snapshot_codec

_SNAPSHOT_SECONDS = 1.0
_POLL_SECONDS = 0.05
_THREAD = re.compile(r"(?:Current thread|Thread) (0x[0-9a-f]+).*\(most recent call first\):")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


async def force_snapshot(process: ForkedProcess, output: Output) -> ProcessSnapshot | None:
    """Signal a worker and read its snapshot. If it cannot run Python, the result has only stacks."""
    dump = _StackDump()
    before = process.memory[SNAPSHOT_OFFSET]
    output.interceptors.add(dump.take)
    try:
        process.dump_stack()
        with trio.move_on_after(_SNAPSHOT_SECONDS), suppress(zlib.error, EncodingError):
            while not dump.threads or process.memory[SNAPSHOT_OFFSET] == before:  # noqa: ASYNC110
                await trio.sleep(_POLL_SECONDS)
            data = zlib.decompressobj().decompress(bytes(process.memory[SNAPSHOT_OFFSET + 1 :]))
            snapshot: ProcessSnapshot = snapshot_codec().decode(data)
            return snapshot
    except ValueError:
        pass  # The worker has died, and the shared memory is unmapped.
    finally:
        output.interceptors.remove(dump.take)
    return ProcessSnapshot([], dump.stacks()) if dump.threads else None


class _StackDump:
    """Picks faulthandler's lines out of a worker's stderr."""

    def __init__(self) -> None:
        self.threads: dict[str, list[StackFrame]] = {}
        self._frames: list[StackFrame] | None = None

    def take(self, line: str) -> bool:
        if thread := _THREAD.search(line):
            self._frames = self.threads[thread[1]] = []
        elif self._frames is not None and (frame := _FRAME.fullmatch(line)):
            file, function = (text.encode().decode("unicode_escape", "replace") for text in frame.group(1, 3))
            number = int(frame[2])
            linecache.checkcache(file)
            source = linecache.getline(file, number).strip()
            self._frames.insert(0, StackFrame(file, number, function, source))
        elif self._frames is None or line not in ("", "  ...", "  <no Python frame>"):
            return False
        return True

    def stacks(self) -> list[ThreadStack]:
        # The main thread comes last, and its outermost frames are the fork server's.
        *others, (_, main) = self.threads.items()
        whole = [ThreadStack("MainThread", main), *(ThreadStack(name, frames) for name, frames in others)]
        users = [
            replace(each, stack=[frame for frame in each.stack if is_users_file(frame.file)])
            for each in whole
        ]
        return [each for each in users if each.stack] or whole
