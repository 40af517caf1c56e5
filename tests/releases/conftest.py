"""Fixtures for the tests in a release's folder. Each one uses the files beside the test that asks for it."""

import json
import shutil
import socket
import sys
from itertools import product, takewhile
from urllib.parse import urlsplit

import pytest
import trio

import runtime
from actors.testing import check_process_leaks
from tests.e2e.shell import open_shell
from tests.releases.stores import replace_in_store

PYTHON = "{}.{}".format(*sys.version_info)
WRONG_PYTHON = "cannot run on this node's"


@pytest.fixture(scope="module")
def stored_home(request):
    """The home from this version of Python. A newer Python gets the newest, as after an upgrade of Python."""
    homes = request.path.parent / ".homes"
    return homes / PYTHON if (homes / PYTHON).exists() else max(homes.iterdir())


@pytest.fixture(scope="module")
def same_python(stored_home):
    if stored_home.name != PYTHON:
        pytest.skip(f"this release has no store from Python {PYTHON}, and pickled code needs its own version")


@pytest.fixture(scope="module")
def reopened(request, stored_home, tmp_path_factory):
    """A shell in which today's code has started a cluster from a copy of the release's RUNTIME_HOME."""
    with check_process_leaks(), open_shell(tmp_path_factory.mktemp("reopened")) as shell:
        shutil.copytree(stored_home, shell.home)
        port = urlsplit(head_url(shell)).port
        with reserve_host(port) as reservation:
            host = reservation.getsockname()[0]
            move_home(shell.home, host)
            options = "--host", host, "--port", str(port), "--http-port", "0", "--dashboard-port", "0"
            shell.runtime("start", *options, *request.module.NODE_OPTIONS).succeeds()
            yield shell


@pytest.fixture
async def cluster(reopened, stored_home, nursery):
    nursery.start_soon(fail_if_an_actor_dies, reopened, stored_home.name != PYTHON)
    token = json.loads((reopened.home / "token.json").read_text())["token"]
    async with runtime.connect(head_url(reopened), token=token) as connected:
        yield connected


async def fail_if_an_actor_dies(shell, is_other_python):
    """Stored work that cannot start is retried for minutes. This ends the test at once, with the reason."""
    while True:
        *lines, _unfinished = (shell.home / "logs/events.log").read_text().split("\n")
        events = [json.loads(each) for each in lines if each.startswith("{")]  # A log opens with a header.
        for event in takewhile(lambda each: each["kind"] != "head", reversed(events)):
            is_expected = is_other_python and WRONG_PYTHON in f"{event['text']}{event['detail']}"
            if event["kind"] == "actor" and event["level"] != "info" and not is_expected:
                raise AssertionError(f"{event['text']}\n{event['detail']}")
        await trio.sleep(0.1)


def head_url(shell):
    return json.loads((shell.home / "head.json").read_text())["url"]


def reserve_host(port):
    """A UDP socket on a loopback address that no other run of these tests has taken."""
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    for digits in product("987", repeat=3):
        try:
            reservation.bind(("127.{}.{}.{}".format(*digits), port))
        except OSError:
            continue
        return reservation
    reservation.close()
    raise RuntimeError(f"port {port} is taken on every loopback address that was tried")


def move_home(home, host):
    """Stored refs hold the ports of the head and of old workers, which another program may have by now.

    On a loopback address of its own the head can have its old port, and nothing else is dialled by mistake.
    """
    replace_in_store(home / "head.sqlite", "127.0.0.1", host)
    for file in home.glob("*.json"):
        file.write_text(file.read_text().replace("127.0.0.1", host))
