import pytest

from runtime.services._observing import DashboardService


@pytest.fixture
async def admission(cluster):
    session = cluster._session
    return await DashboardService.at(session.endpoint, session.head).admit("127.0.0.1")
