import logging
from contextlib import asynccontextmanager

import pytest
import trio

import actors
from tests.actors.local.cast import Parent, Worker, end

RESTARTED_AFTER = {"permanent": {"crash", "kill", "exit"}, "transient": {"crash", "kill"}, "temporary": set()}
RESTART_OF_B = {
    "one_for_one": ["+b"],
    "one_for_all": ["-d", "-c", "-a", "+a", "+b", "+c", "+d"],
    "rest_for_one": ["-d", "-c", "+b", "+c", "+d"],
}


@pytest.mark.parametrize("death", ["crash", "kill", "exit", "stop"])
@pytest.mark.parametrize("restart", RESTARTED_AFTER)
@pytest.mark.parametrize("strategy", RESTART_OF_B)
async def test_who_restarts_and_in_what_order(log, clock, strategy, restart, death):
    restarted = death in RESTARTED_AFTER[restart]
    async with actors.open_supervisor(strategy) as supervisor:
        refs = {
            name: await supervisor.spawn(
                Worker, log, name, name=name, restart=restart if name == "b" else "permanent"
            )
            for name in "abcd"
        }
        log.clear()
        await end(refs["b"], death)
        await trio.sleep(1)
        assert log == ["-b" if death in ("exit", "stop") else "!b", *RESTART_OF_B[strategy] * restarted]
        survivors = "abcd" if restarted else "acd"
        assert [child.name for child in supervisor.children()] == list(survivors)
        assert [await refs[name].ping() for name in survivors] == list(survivors)
        log.clear()
    assert log == [f"-{name}" for name in reversed(survivors)]


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
async def test_group_restart_brings_back_a_transient_sibling_but_no_temporary_one(log, clock, strategy):
    async with actors.open_supervisor(strategy, max_restarts=1) as supervisor:
        first = await supervisor.spawn(Worker, log, "a")
        transient = await supervisor.spawn(Worker, log, "b", restart="transient")
        temporary = await supervisor.spawn(Worker, log, "c", restart="temporary")
        await actors.kill(first)
        await first.ping()
        assert await transient.ping() == "b"
        with pytest.raises(actors.ActorDied, match="stopped by its supervisor"):
            await temporary.ping()
        assert log[3:] == ["!a", "-c", "-b", "+a", "+b"]


async def test_actor_stopped_while_it_waits_for_its_group_stays_stopped(log, clock):
    async with actors.open_supervisor("one_for_all") as supervisor:
        first, second = await supervisor.spawn(Worker, log, "a"), await supervisor.spawn(Worker, log, "b")
        await actors.kill(first)
        await actors.stop(first)
        await trio.sleep(1)
        assert [child.ref for child in supervisor.children()] == [second]
        assert log[2:] == ["!a", "-b", "+b"]


async def test_past_the_budget_children_stop_and_the_block_raises(log, clock):
    with pytest.raises(actors.TooManyRestarts, match="b failed.*2 restarts within 5 s") as caught:
        async with actors.open_supervisor(max_restarts=2) as supervisor:
            refs = [await supervisor.spawn(Worker, log, name) for name in "abc"]
            await end(refs[0], "kill")
            await end(refs[2], "kill")
            await refs[2].ping()
            log.clear()
            await end(refs[1], "crash")
            await trio.sleep_forever()
    assert log == ["!b", "-c", "-a"]
    assert "in fail" in caught.value.__notes__[0]
    with pytest.raises(actors.ActorDied, match="b failed"):
        await refs[1].ping()


async def test_restarts_outside_the_window_are_forgotten(log, clock):
    async with actors.open_supervisor(max_restarts=1, within=5) as supervisor:
        worker = await supervisor.spawn(Worker, log, "a")
        for _ in range(5):
            await actors.kill(worker)
            await trio.sleep(5.1)
        assert (await actors.info(worker)).incarnation == 6


async def test_backoff_doubles_from_nothing_up_to_a_limit(log, clock):
    async with actors.open_supervisor(max_restarts=10) as supervisor:
        worker = await supervisor.spawn(Worker, log, "a")
        for longest in 0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2:
            began = trio.current_time()
            await actors.kill(worker)
            await worker.ping()
            assert 0.75 * longest <= trio.current_time() - began <= longest + 0.002


async def test_backoff_does_not_let_a_crash_loop_slip_through_the_window(log, clock):
    failures = []
    with pytest.raises(actors.TooManyRestarts), trio.fail_after(100):
        async with actors.open_supervisor(max_restarts=20, within=1) as supervisor:
            worker = await supervisor.spawn(Worker, log, "a", failures)
            failures += ["a"] * 100
            await actors.kill(worker)
            await trio.sleep_forever()
    assert len(failures) == 80


async def test_one_childs_backoff_does_not_use_up_anothers_window(log, clock):
    async def kill_each_second(worker):
        for _ in range(30):
            await actors.kill(worker)
            await worker.ping()
            await trio.sleep(1)

    async with actors.open_supervisor(max_restarts=70, within=5) as supervisor:
        async with trio.open_nursery() as nursery:
            for name in "abcdefghij":
                nursery.start_soon(kill_each_second, await supervisor.spawn(Worker, log, name))
        assert [child.incarnation for child in supervisor.children()] == [31] * 10


async def test_failed_restart_is_logged_and_tried_again(log, clock, caplog):
    failures = []
    async with actors.open_supervisor() as supervisor:
        worker = await supervisor.spawn(Worker, log, "a", failures)
        failures.append("a")
        await actors.kill(worker)
        assert (await actors.info(worker)).incarnation == 3
    [record] = caplog.records
    assert (record.levelno, str(record.exc_info[1])) == (logging.ERROR, "a cannot start")


async def test_failed_restart_in_a_group_starts_the_group_over(log, clock):
    failures = []
    async with actors.open_supervisor("one_for_all") as supervisor:
        refs = [await supervisor.spawn(Worker, log, name, failures) for name in "abc"]
        failures.append("b")
        await actors.kill(refs[2])
        await refs[2].ping()
        assert log[3:] == ["!c", "-b", "-a", "+a", "-a", "+a", "+b", "+c"]


async def test_call_waits_thirty_seconds_for_a_restart(log, clock):
    class StartsOnce(Worker):
        def lifespan(self):
            return hang() if log else super().lifespan()

    async with actors.open_supervisor() as supervisor:
        worker = await supervisor.spawn(StartsOnce, log, "a")
        await actors.kill(worker)
        began = trio.current_time()
        with pytest.raises(actors.ActorUnreachable, match="did not run"):
            await worker.ping()
        assert trio.current_time() - began == pytest.approx(30)


async def test_giving_up_escalates_to_the_supervisor_above(log, clock):
    async with actors.open_supervisor() as supervisor:
        parent = await supervisor.spawn(Parent, log, "parent")
        child = await parent.child()
        await end(child, "crash")
        await end(child, "crash")
        assert (await actors.wait_dead(parent, 1)).type_name == "TooManyRestarts"
        assert await parent.child() != child
        assert await (await parent.child()).ping() == "child"
        with pytest.raises(actors.ActorDied):
            await child.ping()


async def test_escalation_reaches_the_top(log, clock):
    with pytest.raises(actors.TooManyRestarts, match="Parent.*TooManyRestarts.*child failed"):
        async with actors.open_supervisor(max_restarts=0) as supervisor:
            child = await (await supervisor.spawn(Parent, log, "parent")).child()
            await end(child, "crash")
            await end(child, "crash")
            await trio.sleep_forever()


@asynccontextmanager
async def hang():
    await trio.sleep_forever()
    yield
