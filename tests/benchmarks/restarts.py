"""How long one machine's cluster takes to work again after a crash: `python -m tests.benchmarks.restarts`."""

import os
import statistics
import tempfile
import time
from pathlib import Path

import trio

import runtime
from runtime.base._home import Home
from tests.clusters import is_alive, sigkill
from tests.e2e.shell import is_ready, open_shell, post, wait_until
from tests.runtime.cast import Counter

_ROUNDS = 5
_HEALTHY_SECONDS = 11
"""A daemon that dies sooner than this after its start is restarted with a backoff."""


def kill(home, *roles):
    """Return the time of the first signal."""
    pids = [each.pid for role in roles for each in home.running(role)]
    began = time.monotonic()
    for pid in pids:
        sigkill(pid)
    wait_until(lambda: not any(map(is_alive, pids)))
    return began


async def seconds_to_new_work(home, role):
    async with runtime.connect(home.head_url(), token=home.read_token()) as cluster:
        await (await cluster.spawn(Counter)).add()
        began = kill(home, role)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cluster.run, os.getpid)
            await (await cluster.spawn(Counter)).add()
        return time.monotonic() - began


def seconds_after_reboot(shell, url):
    """Return the time from the command to the first answer, and how much of it came after `/-/ready`."""
    kill(Home(shell.home), "supervisor", "head", "node")
    began = time.monotonic()
    shell.start()
    wait_until(lambda: is_ready(url))
    ready = time.monotonic()
    post(f"{url}/echo/echo", {"text": "back"})
    return time.monotonic() - began, time.monotonic() - ready


def show(what, seconds):
    print(f"{what}: median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


def measure(shell):
    shell.start()
    shell.runtime("deploy", "app.py:Echo").succeeds()
    seconds = {"head": [], "node": []}
    for _ in range(_ROUNDS):
        time.sleep(_HEALTHY_SECONDS)
        for role, found in seconds.items():
            found.append(trio.run(seconds_to_new_work, Home(shell.home), role))
    for role, found in seconds.items():
        show(f"SIGKILL of the {role}, until a new actor and a task answer", found)
    url = shell.status()["http_url"]
    whole, after_ready = zip(*(seconds_after_reboot(shell, url) for _ in range(_ROUNDS)), strict=True)
    show("`runtime start` after a reboot, until a request is answered", whole)
    show("of which after /-/ready", after_ready)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, open_shell(Path(folder)) as shell:
        measure(shell)
