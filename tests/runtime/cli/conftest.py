import socket

import pytest

from runtime.cli._main import run_command
from tests.e2e.conftest import running, shell

__all__ = ["running", "shell"]


@pytest.fixture
def taken():
    """A loopback port that nobody else can bind, and that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield str(holder.getsockname()[1])


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a command without the cost of a new interpreter, and gives its exit code, stdout and stderr."""
    monkeypatch.setattr("gc.freeze", lambda: None)

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["runtime", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            run_command()
        return exit.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def shared_home(shared_cluster, monkeypatch, no_leaks):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    return shared_cluster.home.path
