import pytest

from tests.runtime.cli.conftest import command
from tests.runtime.node.envs.packages import open_index

__all__ = ["command"]


@pytest.fixture
def index(tmp_path):
    with open_index(tmp_path / "index") as opened:
        yield opened
