"""The entry function for the fork server's tests: it runs its argument as Python."""

import atexit
import os
from pathlib import Path

from runtime.base import _platform

PRELUDE = "import atexit, os, signal, subprocess, sys, time\n"

atexit.register(print, "the server's exit handler")

if counter := os.environ.get("FAKE_OOM_COUNTER"):
    _platform.oom_kill_count = lambda: int(Path(counter).read_text())


def run(argument, memory, fds):
    names = {"memory": memory, "fds": fds, "code": 0}
    exec(PRELUDE + argument.decode(), names)
    return names["code"]


def warm_up():
    os.environ["WARMED_UP"] = "yes"
    yield
