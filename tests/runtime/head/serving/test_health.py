import pytest
import trio

from runtime.head.serving._health import HealthWatch
from runtime.services._serving import Health


@pytest.mark.parametrize(("parked", "is_queueing"), [(0, True), (50, False)])
async def test_open_sockets_are_not_taken_for_a_queue(autojump_clock, parked, is_queueing):
    class Replica:
        async def check(self):
            return Health(50, 50, 0.0, parked=parked)

    watch = HealthWatch()
    with trio.move_on_after(20):
        await watch.wait_unhealthy(Replica(), 30, lambda: None)
    assert watch.queues_while_idle == is_queueing
