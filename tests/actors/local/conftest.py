import pytest

from actors.testing import check_leaks
from actors.wire import current_actor_host


@pytest.fixture
async def log():
    """What the workers did: +started, -stopped, !cancelled. Nothing may be left afterwards."""
    async with check_leaks():
        yield []
    actor_host = current_actor_host()
    assert (actor_host.running_actors, actor_host.records) == ({}, {})
