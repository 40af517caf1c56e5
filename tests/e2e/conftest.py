import pytest

from actors.testing import check_process_leaks
from tests.e2e.shell import open_shell


@pytest.fixture
def shell(tmp_path, no_leaks):
    with open_shell(tmp_path / "shell") as opened:
        yield opened


@pytest.fixture
def other_shell(tmp_path, shell):
    """As if on another machine."""
    with open_shell(tmp_path / "other-shell") as opened:
        yield opened


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """A shell whose cluster is running, for the tests that leave it as they found it."""
    with check_process_leaks(), open_shell(tmp_path_factory.mktemp("running")) as opened:
        opened.start("--cpus", "3", "--resources", '{"GPU": 2}')
        yield opened
