import pytest

from runtime.model._store_url import PostgresUrl


@pytest.fixture
def place(store_url, tmp_path):
    return PostgresUrl(store_url) if store_url else tmp_path / "head.sqlite"
