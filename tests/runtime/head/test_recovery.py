"""Operations that span a restart of the head, a death or a lost message."""

from contextlib import asynccontextmanager
from unittest import mock

import pytest
import trio

import actors
from runtime import Settings
from runtime.head._jobs import Jobs
from runtime.services._worker import WorkerService
from runtime.testing._machines import current_process
from tests.runtime.scripted import Tally, node_states, reached, scripted
from tests.simulation.determinism import overhearing


class Ballast(Tally):
    def __init__(self, load: bytes):
        super().__init__()


class Reader(Tally):
    @actors.idempotent
    async def read(self, seconds: float) -> int:
        total = await self.add()
        await trio.sleep(seconds)
        return total

    @actors.idempotent
    @actors.stream
    async def follow(self, seconds: float):
        yield await self.read(seconds)


@pytest.mark.parametrize("settings", [Settings(max_message_size=1024**2)], ids=["small messages"])
@scripted
async def test_a_head_recovers_more_than_fits_in_a_message(stage, cluster, settings):
    for name in "abc":
        await cluster.spawn(Ballast, bytes(settings.max_message_size // 2), name=name)
    await stage.restart_head()
    assert await (await cluster.lookup(Ballast, "c")).add() == 1


@scripted
async def test_a_wait_for_a_death_does_not_miss_one_that_came_while_the_head_was_down(stage, cluster):
    ref = await cluster.spawn(Tally, restart="permanent")

    async def let_the_client_be_the_last_to_know():
        await trio.sleep(0.1)
        with stage.fault("cut from head", "client"):
            stage.simulated.head.kill()
            stage.world.workers()[0].kill()
            # The first head to come back sees the death, and the second has only its store.
            for _ in range(2):
                await stage.restart_head()
                await trio.sleep(2)

    async with actors.open_background() as nursery:
        nursery.start_soon(let_the_client_be_the_last_to_know)
        with trio.fail_after(20):
            assert await actors.wait_dead(ref) == actors.ProcessExited(signal=9)


@scripted
async def test_an_undeploy_that_the_last_head_carried_out_has_succeeded(stage, cluster):
    model = await cluster.deploy(Tally, name="model")

    async def restart_the_head_as_it_drains():
        await trio.sleep(0.5)
        await stage.restart_head()

    async with actors.open_background() as nursery:
        nursery.start_soon(restart_the_head_as_it_drains)
        async with model.count():
            with stage.fault("cut from head", "a"), stage.fault("cut from head", "b"):
                await cluster.undeploy("model")
    with pytest.raises(actors.ActorNotFound):
        await cluster.undeploy("model")


@pytest.mark.parametrize("kind", ["call", "stream"])
@scripted
async def test_a_call_that_may_have_run_says_so_though_its_retry_is_refused(stage, cluster, kind):
    model = await cluster.deploy(Reader, name="model", drain_timeout=0.1)

    async def undeploy():
        await trio.sleep(0.1)
        await cluster.undeploy("model")

    async def use():
        if kind == "call":
            await model.read(100)
        else:
            async with model.follow(100) as items:
                await anext(items)

    async with actors.open_background() as nursery:
        nursery.start_soon(undeploy)
        with pytest.raises(actors.ActorDied) as caught:
            await use()
    assert (reached, caught.value.may_have_run) == ([1], True)
    assert type(caught.value.__cause__) is actors.ActorNotFound


@scripted
async def test_a_head_that_is_slow_to_recover_blames_no_node_for_it(stage, cluster):
    ref = await cluster.spawn(Tally)
    lifespan = Jobs.lifespan

    @asynccontextmanager
    async def slow_lifespan(jobs):
        await trio.sleep(stage.simulated.settings.node_timeout + 2)
        async with lifespan(jobs):
            yield

    with mock.patch.object(Jobs, "lifespan", slow_lifespan):
        await stage.restart_head()
        assert (await actors.info(ref)).incarnation == 1
    assert await node_states(cluster) == ["alive", "alive"]


class Tidy(Tally):
    @asynccontextmanager
    async def lifespan(self):
        yield
        reached.append("teardown")


@scripted
async def test_a_stop_that_is_lost_on_its_way_to_the_worker_is_sent_again(stage, cluster):
    ref = await cluster.spawn(Tidy)
    lost = []

    def lose_the_first_halt(channel, kind, message, *_):
        if (channel.actor_id, message.name) == (WorkerService.published_as, "halt") and not lost:
            lost.append(link := channel.outgoing._carrier)
            trio.lowlevel.current_trio_token().run_sync_soon(link.close, "it was lost")
            stage.world.links.cut(current_process.get().name, stage.world.workers()[0].name)

    with overhearing(lose_the_first_halt):
        await actors.stop(ref)
    assert lost
    assert reached == ["teardown"]
