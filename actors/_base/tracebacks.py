"""Telling this library's code, and Trio's, from the user's, and removing its frames from tracebacks."""

import os
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import TracebackType

import trio

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_TRIO_ROOT = os.path.dirname(os.path.dirname(trio.__file__))
_STDLIB = os.path.dirname(traceback.__file__)
_STDLIB_PLUMBING = "contextlib.py", "threading.py", "asyncio/", "concurrent/futures/"
_PLUMBING = (
    *(os.path.join(_ROOT, package, "") for package in ("actors", "runtime")),
    *(os.path.join(_TRIO_ROOT, package, "") for package in ("trio", "outcome")),
    *(os.path.join(_STDLIB, name) for name in _STDLIB_PLUMBING),
    "<frozen runpy>",
    "<frozen importlib.",
)


def is_users_file(filename: str) -> bool:
    return not filename.startswith(_PLUMBING)


def is_framework_code(definition: object) -> bool:
    """Whether a class or function is part of this library. Metrics and spans leave out its calls."""
    return str(getattr(definition, "__module__", "")).partition(".")[0] in ("actors", "runtime")


def users_frames(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    return traceback.StackSummary.from_list([frame for frame in frames if is_users_file(frame.filename)])


advisers: list[Callable[[BaseException], str | None]] = []
"""Functions that may say what to change, about an error that is to be reported to another process."""


def add_advice(error: BaseException) -> None:
    for advise in advisers:
        with suppress(Exception):  # The error's own code may fail.
            if (advice := advise(error)) and advice not in getattr(error, "__notes__", ()):
                error.add_note(advice)


def format_error(error: BaseException) -> str:
    """Format `error` with only the user's frames. If it has none, the bug is ours and all are kept."""
    report = traceback.TracebackException.from_exception(error)
    parts = [report]
    for part in parts:
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    if any(is_users_file(frame.filename) for part in parts for frame in part.stack):
        for part in parts:
            part.stack = users_frames(part.stack)
    return "".join(report.format())


def hide_own_frames(error: BaseException) -> None:
    """Drop our frames from the traceback. Follow this with a bare `raise`, which adds no frame."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        if is_users_file(entry.tb_frame.f_code.co_filename):
            entries.append(entry)
        entry = entry.tb_next
    for each in reversed(entries):
        entry = TracebackType(entry, each.tb_frame, each.tb_lasti, each.tb_lineno)
    error.__traceback__ = entry
