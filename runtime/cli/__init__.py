"""The `runtime` command, which runs in a process of its own as a client of the cluster.

Start with `_main.py`, which says which file holds each command.
"""

import os
import signal

__all__ = ["main"]


def main() -> None:
    # The handler is set first, because a KeyboardInterrupt during an import is printed or lost.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_at_once)
    from runtime.cli._main import run_command

    run_command()


def _exit_at_once(number: int, frame: object) -> None:
    """Exit with no cleanup. A command replaces this handler while it has anything to clean up."""
    try:
        os.write(2, b"Interrupted.\n")
    finally:
        os._exit(128 + number)
