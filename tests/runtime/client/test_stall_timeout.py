"""A class's `stall_timeout` overrides the cluster's in the worker, the node agent and the health checks."""

import math
import time

import pytest
import trio

import actors
from runtime import Settings
from tests.runtime.scripted import scripted


class Usual(actors.Actor):
    stuck = False

    async def incarnation(self) -> str:
        return f"{actors.current(self)} {actors.current_incarnation()}"

    async def ignore_cancellation(self, seconds: float) -> None:
        with trio.move_on_after(seconds, shield=True):
            await trio.sleep_forever()

    async def hang_next_health_check(self) -> None:
        self.stuck = True

    async def check_health(self) -> None:
        if self.stuck:
            await trio.sleep(20)
            self.stuck = False

    async def block_loop(self) -> None:
        time.sleep(100)


class Impatient(Usual, stall_timeout=1):
    pass


class Patient(Usual, stall_timeout=math.inf):
    pass


@pytest.mark.parametrize(
    ("settings", "cls", "is_replaced"),
    [(Settings(), Impatient, True), (Settings(stall_timeout=1), Patient, False)],
)
@scripted
async def test_the_worker_and_the_health_checks_obey_it(stage, cluster, settings, cls, is_replaced):
    ref, handle = await cluster.spawn(cls, restart="permanent"), await cluster.deploy(cls)
    before = [await ref.incarnation(), await handle.incarnation()]
    await handle.hang_next_health_check()
    with trio.move_on_after(0.5):
        await ref.ignore_cancellation(10)
    await trio.sleep(25)
    assert (await ref.incarnation() != before[0]) == is_replaced
    assert (await handle.incarnation() != before[1]) == is_replaced


async def test_the_node_agent_obeys_it(cluster):
    ref = await cluster.spawn(Impatient)
    await ref.incarnation()
    with trio.move_on_after(0.5):
        await ref.block_loop()
    with trio.fail_after(25):  # The cluster's own timeout is 30 s.
        assert await actors.wait_dead(ref) == actors.Stalled()


@pytest.mark.parametrize("seconds", [0, -1, math.nan, "5"])
def test_a_bad_value_is_refused(seconds):
    with pytest.raises(ValueError, match="stall_timeout must be"):

        class Bad(actors.Actor, stall_timeout=seconds):
            pass
