"""A program that forks a head and a node, which then share one round of imports and most of its memory.

Against two interpreters, that saves 10% of an idle cluster's memory and 6% of a cold start. The program stays
as their parent and reports their exit codes. It exits when both have, or when its stdin closes. If the
launcher sends it a `Supervision` instead, it becomes their supervisor. It can also fork just one of them.
"""

import gc

if __name__ == "__main__":
    gc.disable()  # Importing makes little garbage.

import contextlib
import importlib
import os
import select
import sys

from runtime.base._platform import set_process_name
from runtime.launch._children import Child, Children
from runtime.launch._pair_member import NUMBER, Descriptors
from runtime.launch._supervisor import Supervisor
from runtime.model._daemons import Supervision, unframe


def main() -> None:
    set_process_name("runtime-pair")
    arguments = (each.split(",") for each in sys.argv[1:])
    given = {role: Descriptors(*map(int, fds)) for role, *fds in arguments}
    if "node" in given:
        import runtime.worker._rehearsal  # noqa: F401  # Importing it after the fork would copy pages.
    mains = {role: importlib.import_module(f"runtime.{role}.__main__").main for role in given}
    gc.freeze()  # A collection would copy every page that holds an object.
    gc.enable()
    # This returns only in a child, which so runs its daemon outside all of the parent's frames.
    mains[_fork_and_watch(given)]()


def _fork_and_watch(given: dict[str, Descriptors]) -> str:
    children = Children()
    forked = {}
    for role, own in given.items():
        if (child := children.fork(own.stdin, own.stdout, own.stderr)) is None:
            _report(own.reports, os.getpid())
            _close(*(fd for each in given.values() for fd in each))
            return role
        forked[role] = child
    _close(*(fd for each in given.values() for fd in (each.stdin, each.stdout, each.stderr)))
    supervision = _report_until_told(children, {forked[role]: own.reports for role, own in given.items()})
    _close(*(each.reports for each in given.values()))
    if supervision is not None and (to_run := Supervisor(supervision, children, forked).run()):
        return to_run
    os._exit(0)


def _report_until_told(children: Children, report_fds: dict[Child, int]) -> Supervision | None:
    received = b""
    while (supervision := unframe(received, Supervision)) is None:
        for child in children.reap():
            assert child.returncode is not None
            _report(report_fds[child], child.returncode)
        if all(child.returncode is not None for child in report_fds):
            return None
        if 0 in select.select([0, children.wakeup], [], [])[0]:
            if not (more := os.read(0, 65536)):
                return None
            received += more
    assert isinstance(supervision, Supervision)
    return supervision


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)


def _report(fd: int, number: int) -> None:
    with contextlib.suppress(BrokenPipeError):  # The launcher has exited.
        os.write(fd, NUMBER.pack(number))


if __name__ == "__main__":
    main()
