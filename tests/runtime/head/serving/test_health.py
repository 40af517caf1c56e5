from types import SimpleNamespace

import pytest
import trio

from runtime.services._serving import Health
from runtime.worker.serving._checks import HealthChecks


@pytest.mark.parametrize(("parked", "is_queueing"), [(0, True), (50, False)])
async def test_open_sockets_are_not_taken_for_a_queue(autojump_clock, nursery, parked, is_queueing):
    mailbox = SimpleNamespace(
        unanswered=range(50), arrivals=50, parked=parked, load=50 - parked, refusing=True
    )
    checks = HealthChecks(SimpleNamespace(mailbox=mailbox), SimpleNamespace(cause=None), 30, nursery)
    health = Health()
    with trio.move_on_after(20):
        while True:
            health = await checks.wait_for_news(health)
    assert health.queues_while_idle == is_queueing
