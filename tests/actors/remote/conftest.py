import pytest

from actors.testing import check_leaks, open_network
from tests.actors.calls.cast import Producer


@pytest.fixture
async def network():
    async with check_leaks(), open_network() as network:
        yield network


@pytest.fixture
async def host(network):
    return await network.add_host("far", max_restarts=1000)


@pytest.fixture
async def far(host, probe):
    """An actor on `host`, to which a link is up."""
    far = await host.spawn(Producer, probe)
    await far.add(0)
    return far
