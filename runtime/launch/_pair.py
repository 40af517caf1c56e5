"""A program that starts a head and a node, which then share one round of imports and most of its memory.

Against two interpreters, that saves 10% of an idle cluster's memory and 6% of a cold start. The program stays
as their parent and reports their exit codes. It exits when both have, or when its stdin closes.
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
    import runtime.worker._rehearsal  # noqa: F401  # Importing it after the fork would copy pages.
    from runtime.head.__main__ import main as run_head
    from runtime.node.__main__ import main as run_node

    gc.freeze()  # A collection would copy every page that holds an object.
    gc.enable()
    report_fds = {}
    for run, own in zip((run_head, run_node), given, strict=True):
        if (pid := os.fork()) == 0:
            _set_up_child(own, given)
            return run()
        report_fds[pid] = own.reports
    for each in given:
        for fd in each.stdin, each.stdout, each.stderr:
            os.close(fd)
    signal.signal(signal.SIGCHLD, lambda *_: _reap(report_fds))
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.raise_signal(signal.SIGCHLD)  # A child may have ended already.
    os.read(0, 1)
    os._exit(0)


def _set_up_child(own: Descriptors, given: list[Descriptors]) -> None:
    os.setsid()
    _report(own.reports, os.getpid())
    for target, source in enumerate((own.stdin, own.stdout, own.stderr)):
        os.dup2(source, target)
    for each in given:
        for fd in each:
            os.close(fd)


def _reap(report_fds: dict[int, int]) -> None:
    try:
        while (dead := os.waitpid(-1, os.WNOHANG))[0]:
            pid, status = dead
            _report(report_fds[pid], os.waitstatus_to_exitcode(status))
    except ChildProcessError:
        os._exit(0)


def _report(fd: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # The launcher has exited.
        os.write(fd, NUMBER.pack(number))


if __name__ == "__main__":
    main()
