"""Each mistake gets one line on stderr and a non-zero exit, and leaves no process behind."""

import re
from pathlib import Path

import pytest

from tests.e2e.shell import FREE_PORTS

START = "start", *FREE_PORTS


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("begin",), "No such command"),
        ((*START, "--cpus", "nan"), "amount of CPU"),
        ((*START, "--resources", "{GPU: 1}"), "is not a JSON object"),
        ((*START, "--resources", '{"GPU": -1}'), "amount of GPU"),
        ((*START, "--port", "65536"), "from 0 to 65535"),
        ((*START, "--host", ""), "is not an IP address"),
        ((*START, "--config", "app.py"), "app.py: not valid TOML"),
        ((*START, "--address", "ws://127.0.0.1:1"), "cannot go with --address"),
        (("status", "--address", "127.0.0.1"), "write it as ws://HOST:PORT"),
        (("status",), "no cluster is running"),
        (("token",), "there is no token"),
        (("deploy", "app.py:Echo"), "no cluster is running"),
        (("deploy", "app.py:Echo", "--replicas", "0"), "from 1 to"),
        (("deploy", "app.py:Echo", "--route", "echo"), "a route is a path"),
        (("deploy", "app.py:Echo", "--name", "a\nb"), "printable characters"),
        (("deploy", "app.py:Hidden", "--route", "/x"), "@runtime.endpoint"),
        (("deploy", "app.py:Plain"), "not a subclass of actors.Actor"),
        (("deploy", "app.py:Ecco"), "Did you mean Echo?"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, tuple) else "",
)
def test_without_a_cluster(shell, arguments, expected):
    assert expected in shell.runtime(*arguments).fails()


def test_an_app_in_place_of_a_class(shell):
    (shell.folder / "site_app.py").write_text("import starlette.routing\napp = starlette.routing.Router()\n")
    assert "@runtime.asgi" in shell.runtime("deploy", "site_app:app").fails()


def test_a_module_that_fails_to_import(shell):
    (shell.folder / "faulty.py").write_text("\nimport something_missing\n")
    line = shell.runtime("serve", "faulty.py:Model", "--http-port", "0").fails()
    assert "faulty.py, line 2: ModuleNotFoundError" in line


@pytest.mark.parametrize("option", ["--port", "--http-port", "--dashboard-port"])
def test_a_busy_port(shell, taken, option):
    line = shell.runtime(*START, option, taken).fails()
    assert f":{taken} (Address already in use)" in line
    assert option in line
    assert not any(shell.home.glob("daemons/*"))


def test_nothing_at_the_address(shell, taken):
    address = "--address", f"ws://127.0.0.1:{taken}"
    assert "no cluster is running" in shell.runtime("start", *address, RUNTIME_TOKEN="any").fails()
    assert "no cluster is running" in shell.runtime("serve", "app.py:Echo", *address).fails()


def test_a_damaged_store(shell):
    shell.home.mkdir()
    (shell.home / "head.sqlite").write_bytes(b"not a database" * 100)
    assert "head.sqlite is damaged" in shell.runtime(*START).fails()
    assert not any(shell.home.glob("daemons/*"))


def test_a_home_that_is_a_file(shell):
    assert "set RUNTIME_HOME" in shell.runtime(*START, RUNTIME_HOME="app.py").fails()


def test_a_token_that_is_not_the_homes(shell):
    shell.home.mkdir()
    (shell.home / "token.json").write_text('{"version": 1, "token": "old"}')
    assert "RUNTIME_TOKEN is not the token" in shell.runtime(*START, RUNTIME_TOKEN="new").fails()


@pytest.mark.usefixtures("no_leaks")
class TestWithACluster:
    @pytest.mark.parametrize(
        ("options", "complaint"),
        [
            (["--block"], "`runtime stop` ends it"),
            (["--cpus", "4", "--resources", '{"GPU": 2, "far": 1}'], "with 0 far and 3 CPU;"),
            (["--host", "localhost"], "with --host 127.0.0.1;"),
            (["--labels", '{"zone": "a"}'], "with --labels {};"),
            *(
                ([flag, "1"], f"with {flag} ")
                for flag in ("--port", "--http-port", "--grpc-port", "--dashboard-port")
            ),
            (["--config", "other.toml"], "with a different --config;"),
        ],
    )
    def test_starting_it_again_differently(self, running, command, monkeypatch, options, complaint):
        monkeypatch.setenv("RUNTIME_HOME", str(running.home))
        monkeypatch.chdir(running.folder)
        Path("other.toml").write_text("[settings]\nnode_timeout = 11\n")
        code, _, errors = command("start", *options)
        assert (code, "already running" in errors, complaint in errors) == (1, True, True), errors

    def test_a_wrong_or_missing_token(self, running, shell):
        address = "--address", running.status()["head"]["address"]
        assert "different token" in shell.runtime("status", *address, RUNTIME_TOKEN="wrong").fails()
        assert "different token" in shell.runtime("start", *address, RUNTIME_TOKEN="wrong").fails()
        assert "needs a token" in shell.runtime("start", *address).fails()

    def test_an_unknown_deployment(self, running):
        assert "no deployment named 'ghost'" in running.runtime("undeploy", "ghost").fails()

    def test_a_constructor_that_needs_arguments(self, running):
        assert "'size'" in running.runtime("deploy", "app.py:Needy").fails()

    def test_a_constructor_that_raises(self, running):
        line = running.runtime("deploy", "app.py:Broken").fails()
        assert r"ValueError: no \x1b[31mweights" in line
        log = Path(re.search(r"details are in (.*)\)", line)[1])
        assert "in __init__" in log.read_text()
        assert running.status()["deployments"] == []

    def test_a_module_that_fails_to_import_in_the_worker(self, running):
        source = "import os, actors\nos.environ['ONLY_IN_THIS_SHELL']\nclass Model(actors.Actor): ..."
        (running.folder / "picky.py").write_text(source)
        line = running.runtime("deploy", "picky.py:Model", ONLY_IN_THIS_SHELL="1").fails()
        assert "KeyError: 'ONLY_IN_THIS_SHELL'" in line
