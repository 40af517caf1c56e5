"""Opening pipes to a process that another process will fork."""

import os
from contextlib import ExitStack

import trio


def open_pipe(ours: ExitStack, theirs: ExitStack, *, we_read: bool) -> tuple[trio.lowlevel.FdStream, int]:
    """Return our end as a stream and the child's as a descriptor. `ours` and `theirs` close them."""
    reader, writer = os.pipe()
    near, far = (reader, writer) if we_read else (writer, reader)
    theirs.callback(os.close, far)
    stream = trio.lowlevel.FdStream(near)
    ours.callback(stream.close)
    return stream, far
