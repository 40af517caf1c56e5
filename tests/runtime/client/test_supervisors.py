"""Supervisors whose children are real processes on two nodes."""

import itertools
from functools import partial

import pytest
import trio

import actors
from tests.clusters import eventually, is_alive, sigkill
from tests.runtime.cast import Counter, Diarist, events, pids, used

SIDES = {"a": "left", "b": "right", "c": "left"}


async def next_restart(stream, name):
    async for event in stream:
        if (event.kind, event.name) == ("restarted", name):
            return


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("one_for_one", ["b starting"]),
        ("rest_for_one", ["c stopped", "b starting", "c starting"]),
        ("one_for_all", ["c stopped", "a stopped", "a starting", "b starting", "c starting"]),
    ],
)
async def test_strategies_after_a_sigkill(cluster, tmp_path, strategy, expected):
    diary = tmp_path / "diary"
    async with cluster.open_supervisor(strategy) as supervisor, supervisor.events() as stream:
        refs = [
            await supervisor.spawn(Diarist, diary, name, name=name, resources={side: 1})
            for name, side in SIDES.items()
        ]
        a, b, _ = [await actors.info(ref) for ref in refs]
        assert a.node != b.node
        sigkill(b.pid)
        await next_restart(stream, expected[-1][0])
        assert events(diary)[3:] == expected
    assert events(diary)[-3:] == ["c stopped", "b stopped", "a stopped"]
    assert not any(map(is_alive, pids(diary)))
    assert await used(cluster) == 0


async def test_restart_kinds_after_a_sigkill(cluster):
    async with cluster.open_supervisor() as supervisor:
        refs = {
            kind: await supervisor.spawn(Counter, name=kind, restart=kind)
            for kind in ("permanent", "transient", "temporary")
        }
        for ref in refs.values():
            sigkill(await ref.pid())
            assert await actors.wait_dead(ref, 1) == actors.ProcessExited(signal=9)
        assert await refs["permanent"].add() == await refs["transient"].add() == 1
        with pytest.raises(actors.ActorDied):
            await refs["temporary"].add()
        assert [child.name for child in supervisor.children()] == ["permanent", "transient"]


async def test_too_many_sigkills_end_the_block(cluster):
    with pytest.raises(actors.TooManyRestarts, match="signal 9"):
        async with cluster.open_supervisor(max_restarts=1, within=60) as supervisor:
            bystander, victim = await supervisor.spawn(Counter), await supervisor.spawn(Counter)
            pid = await bystander.pid()
            for _ in range(2):
                sigkill(await victim.pid())
            await trio.sleep_forever()
    assert not is_alive(pid)


async def test_one_of_ten_starting_children_fails(cluster, tmp_path):
    diary = tmp_path / "diary"
    with pytest.RaisesGroup(pytest.RaisesExc(actors.SpawnFailed, match="no such model")):
        async with cluster.open_supervisor() as supervisor, trio.open_nursery() as nursery:
            for number, start in enumerate(["well"] * 4 + ["never"] * 5 + ["raising"]):
                nursery.start_soon(
                    partial(supervisor.spawn, Diarist, diary, str(number), start, resources={"CPU": 0.5})
                )
    assert not any(map(is_alive, pids(diary)))
    assert await used(cluster) == 0


class CancelAtStep(trio.abc.Instrument):
    """Cancels `scope` before the given step of the current task or its descendants."""

    def __init__(self, step, scope):
        self.remaining, self.scope, self.root = step, scope, trio.lowlevel.current_task()

    def before_task_step(self, task):
        while task is not self.root and task.parent_nursery is not None:
            task = task.parent_nursery.parent_task
        if task is self.root:
            self.remaining -= 1
            if self.remaining < 0:
                self.scope.cancel()


async def test_cancelling_a_spawn_at_each_checkpoint_leaves_nothing(cluster):
    for step in itertools.count():
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(step, scope))
            await cluster.spawn(Counter, name="doomed", resources={"CPU": 1})
        trio.lowlevel.remove_instrument(instrument)
        if not scope.cancelled_caught:
            break
        assert await used(cluster) == 0
        with pytest.raises(actors.ActorNotFound):
            await cluster.lookup(Counter, "doomed")
    assert step > 1


async def test_cancelling_a_supervisor_at_each_checkpoint_of_spawn_call_and_shutdown_leaves_nothing(cluster):
    for step in itertools.count():
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(step, scope))
            async with cluster.open_supervisor() as supervisor:
                await (await supervisor.spawn(Counter, name="doomed", resources={"CPU": 1})).add()
        trio.lowlevel.remove_instrument(instrument)
        assert await used(cluster) == 0
        assert not await cluster._session.directory.overview()
        if not scope.cancel_called:
            break
    assert step > 10


async def test_cancelling_a_start_that_is_under_way_ends_its_process(cluster, tmp_path):
    diary = tmp_path / "diary"
    async with actors.open_background() as nursery:
        nursery.start_soon(
            partial(cluster.spawn, Diarist, diary, "a", "never", name="slow", resources={"CPU": 1})
        )
        [pid] = await eventually(lambda: pids(diary))
    assert not is_alive(pid)
    assert await used(cluster) == 0
