"""Queues and their leases with the real scheduler, on the mock clock and with no workers."""

from contextlib import asynccontextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import trio

import actors
import runtime
from actors.wire import CallAttempts
from runtime.client.tasks._dispatcher import Dispatcher
from runtime.client.tasks._queue import TaskQueue
from runtime.head.scheduling._scheduler import Scheduler
from runtime.model._needs import Needs
from runtime.services._scheduling import PlacementRequest

ONE_CPU = Needs({"CPU": 1})


class DoomedSession:
    """Every worker dies a second into its start."""

    console = owner = owner_client = None

    def __init__(self, scheduler=None):
        self.scheduler = scheduler
        self.shipper = SimpleNamespace(upload=self.upload)
        self.endpoint = SimpleNamespace(
            closed=False, actor_host=SimpleNamespace(new_id=map(str, count()).__next__)
        )

    async def upload(self, bundles):
        await trio.lowlevel.checkpoint()

    async def create(self, spec):
        await trio.sleep(1)
        raise actors.SpawnFailed("it died")


@asynccontextmanager
async def open_scheduler(cpus):
    async with actors.open_supervisor(max_restarts=0) as supervisor:
        scheduler = await supervisor.spawn(Scheduler)
        await scheduler.open_node("node", {"CPU": cpus}, {})
        yield supervisor, scheduler


@asynccontextmanager
async def open_queue(cpus):
    async with open_scheduler(cpus) as (supervisor, scheduler):
        session = DoomedSession(scheduler)
        queue = TaskQueue(session.endpoint, "f")
        await supervisor.spawn(Dispatcher, session, queue, None, [], ONE_CPU, None, lambda: None)
        yield scheduler, queue


@pytest.mark.parametrize("cpus", [1, 4])
async def test_queued_tasks_outlast_their_node_but_later_ones_are_refused(autojump_clock, cpus):
    async with open_queue(cpus) as (scheduler, queue), actors.open_background() as judge:

        async def keep_refusing():
            await trio.sleep(0.5)
            await scheduler.close_node("node")
            while True:
                await scheduler.refuse(ONE_CPU.shape, "no node")
                await trio.sleep(0.25)

        judge.start_soon(keep_refusing)
        async with actors.open_background() as callers:
            for _ in range(5):
                callers.start_soon(queue.choose, CallAttempts(()))
            await trio.sleep(3)
            assert len(queue.waiters) == 5
        await trio.sleep(1)
        with pytest.raises(runtime.Infeasible), trio.fail_after(2):
            await queue.choose(CallAttempts(()))


async def test_workers_that_keep_dying_as_they_start_fail_the_task(autojump_clock):
    async with open_queue(1) as (_, queue):
        with pytest.raises(actors.SpawnFailed), trio.fail_after(4):
            await queue.choose(CallAttempts(()))


async def test_a_loan_survives_the_late_end_of_the_one_before(autojump_clock):
    async with (
        open_scheduler(1) as (_, scheduler),
        scheduler.lease("parent", PlacementRequest("f", ONE_CPU), 1) as words,
        actors.open_background() as nursery,
    ):
        await anext(words)
        nursery.start_soon(scheduler.lend, "parent")
        with trio.move_on_after(1):
            await scheduler.lend("parent")
        await trio.sleep(1)
        assert (await scheduler.loads())[0].used == {}
