import pytest

from tests.runtime.envs.packages import open_index


@pytest.fixture
def index(tmp_path):
    with open_index(tmp_path / "index") as opened:
        yield opened
