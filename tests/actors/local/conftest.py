import pytest

from actors.testing import check_leaks
from actors.wire import current_site


@pytest.fixture
async def log():
    """What the workers did: +started, -stopped, !cancelled. Nothing may be left afterwards."""
    async with check_leaks():
        yield []
    site = current_site()
    assert (site.cells, site.records) == ({}, {})
