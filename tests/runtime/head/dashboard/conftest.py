import pytest

from actors.wire import Service
from runtime.head.dashboard._server import DASHBOARD, Dashboard


@pytest.fixture
async def admission(cluster):
    session = cluster._session
    return await session.endpoint.service(Dashboard, Service(session.head, DASHBOARD)).admit("127.0.0.1")
