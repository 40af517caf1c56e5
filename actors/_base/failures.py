"""Failures that no caller is told about. They are always logged, and a test can also listen for them."""

from collections.abc import Callable

failure_listeners: list[Callable[[str, str], None]] = []
"""Each is called, on any thread, with a summary and a traceback. One crash may be announced several times."""


def announce_failure(summary: str, traceback: str) -> None:
    for listener in list(failure_listeners):
        listener(summary, traceback)
