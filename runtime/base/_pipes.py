"""Pipes to a process that somebody else will fork."""

import os
from contextlib import ExitStack

import trio


def open_pipe(ours: ExitStack, theirs: ExitStack, *, we_read: bool) -> tuple[trio.lowlevel.FdStream, int]:
    """Our end and the other, each of which is closed with its stack."""
    reader, writer = os.pipe()
    near, far = (reader, writer) if we_read else (writer, reader)
    theirs.callback(os.close, far)
    stream = trio.lowlevel.FdStream(near)
    ours.callback(stream.close)
    return stream, far
