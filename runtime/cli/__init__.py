"""The `runtime` command, which runs in a process of its own as a client of the cluster.

Each command has a file. Start with `_main.py`, which lists them.
"""

import os
import signal

__all__ = ["main"]


def main() -> None:
    # Before the imports, amid which a KeyboardInterrupt would be printed, or lost.
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, _exit_at_once)
    from runtime.cli._main import run_command

    run_command()


def _exit_at_once(number: int, frame: object) -> None:
    """Commands take over the signal for as long as they have anything to clean up."""
    try:
        os.write(2, b"Interrupted.\n")
    finally:
        os._exit(128 + number)
