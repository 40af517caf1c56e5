import os

import pytest

from tests.runtime.cli.conftest import command
from tests.runtime.node.envs.builder import Builder
from tests.runtime.node.envs.packages import open_index

__all__ = ["command"]


@pytest.fixture
def index(tmp_path):
    with open_index(tmp_path / "index") as opened:
        yield opened


@pytest.fixture
def builder(tmp_path, monkeypatch, no_leaks):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.endswith("_CA_BUNDLE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    return Builder(tmp_path)
