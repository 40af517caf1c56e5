import pytest

from tests.runtime.worker.keyed.cast import seen


@pytest.fixture(autouse=True)
def nothing_seen():
    seen.clear()
