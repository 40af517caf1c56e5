"""A program that starts a head and a node, which then share one round of imports and most of its memory.

It stays as their parent, to report how they end, until they have or its stdin does.
"""

import contextlib
import gc
import os
import signal
import sys

from runtime.base._platform import set_process_name
from runtime.launch._pair_member import NUMBER, Descriptors


def main() -> None:
    set_process_name("runtime-pair")
    given = [Descriptors(*map(int, each.split(","))) for each in sys.argv[1:]]
    gc.disable()  # Importing makes little garbage.
    import runtime.worker._rehearsal  # noqa: F401  # Or the fork server would copy pages as it did so.
    from runtime.head.__main__ import main as run_head
    from runtime.node.__main__ import main as run_node

    gc.freeze()  # A collection would copy every page that holds an object.
    gc.enable()
    news = {}
    for run, own in zip((run_head, run_node), given, strict=True):
        if (pid := os.fork()) == 0:
            _take_over(own, given)
            return run()
        news[pid] = own.news
    for each in given:
        for fd in each.stdin, each.stdout, each.stderr:
            os.close(fd)
    signal.signal(signal.SIGCHLD, lambda *_: _reap(news))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.raise_signal(signal.SIGCHLD)  # One may have ended already.
    os.read(0, 1)
    os._exit(0)


def _take_over(own: Descriptors, given: list[Descriptors]) -> None:
    os.setsid()
    _tell(own.news, os.getpid())
    for target, source in enumerate((own.stdin, own.stdout, own.stderr)):
        os.dup2(source, target)
    for each in given:
        for fd in each:
            os.close(fd)


def _reap(news: dict[int, int]) -> None:
    try:
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = dead
            _tell(news[pid], os.waitstatus_to_exitcode(status))
    except ChildProcessError:
        os._exit(0)


def _tell(fd: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # Our starter has gone.
        os.write(fd, NUMBER.pack(number))


if __name__ == "__main__":
    main()
