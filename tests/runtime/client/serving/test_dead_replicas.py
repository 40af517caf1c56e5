"""The three ways in which a router learns of a death, and the states that are not death."""

import itertools
from collections import Counter
from functools import partial

import pytest
import trio

import actors
import runtime
from actors.wire import target_of
from tests.runtime.client.serving.stage import gather, open_stage

SIGKILLED = actors.ProcessExited(signal=9)


def routed(handle):
    return sorted(target_of(handle).routing.replicas)


def burials(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "runtime.serve"]


async def keyed_to(handle, name):
    for key in map(str, range(100)):
        if await runtime.with_key(handle, key).work() == name:
            return runtime.with_key(handle, key)
    raise AssertionError(f"no key leads to {name}")


async def kill_after(stage, name, seconds):
    await trio.sleep(seconds)
    stage.kill(name)


async def test_a_probe_finds_a_death(autojump_clock, caplog):
    async with open_stage("ab") as stage:
        handle = await stage.warm_handle()
        stage.kill("a")
        await trio.sleep(1)
        assert routed(handle) == ["b"]
    assert burials(caplog) == [f"replica a is out of routing: {SIGKILLED}, seen by a probe"]


async def test_a_request_that_had_not_started_goes_elsewhere_unnoticed(autojump_clock, caplog):
    async with open_stage("ab") as stage:
        handle = await keyed_to(await stage.warm_handle(), "a")
        stage.network.delay(0.1, "a", "here")
        stage.starts.clear()
        results = await gather(partial(handle.work, "once"), partial(kill_after, stage, "a", 0.05))
        assert results[0] == "b"
        assert stage.starts == [("b", "once")]
        assert routed(handle) == ["b"]
    assert burials(caplog) == [
        f"replica a is out of routing: {SIGKILLED}, seen by a request that it had not started"
    ]


@pytest.mark.parametrize("method", ["safe", "work"])
async def test_a_running_request_is_run_again_only_if_idempotent(autojump_clock, caplog, method):
    async with open_stage("ab") as stage:
        handle = await keyed_to(await stage.warm_handle(), "a")
        stage.starts.clear()
        running, _ = await gather(
            partial(getattr(handle, method), "running", 1), partial(kill_after, stage, "a", 0.1)
        )
        runs = Counter(tag for _, tag in stage.starts)
        if method == "safe":
            assert (running, runs) == ("b", {"running": 2})
        else:
            assert (type(running), running.may_have_run, running.cause) == (actors.ActorDied, True, SIGKILLED)
            assert runs == {"running": 1}
    assert burials(caplog) == [
        f"replica a is out of routing: {SIGKILLED}, seen by a request that it was running"
    ]


async def test_requests_behind_a_running_one_are_proved_not_to_have_started(autojump_clock, caplog):
    async with open_stage("ab") as stage:
        handle = await keyed_to(await stage.warm_handle(), "a")
        calls = [partial(handle.work, "", 1)] * 4
        running, *queued, _ = await gather(*calls, partial(kill_after, stage, "a", 0.1), spacing=0.01)
        assert (type(running), queued) == (actors.ActorDied, ["b"] * 3)
    assert len(burials(caplog)) == 1


async def test_a_late_table_does_not_bring_back_the_dead(autojump_clock):
    async with open_stage("ab") as stage:
        handle = await stage.warm_handle()
        stage.kill("a")
        await trio.sleep(1)
        await stage.add("c")
        await trio.sleep(0.01)
        assert routed(handle) == ["b", "c"]


async def test_removing_three_quarters_of_the_replicas_costs_no_backoff(autojump_clock):
    async with open_stage("abcdefgh", concurrency=100, max_ongoing=100) as stage:
        handle = await stage.warm_handle()

        async def kill_most():
            await trio.sleep(0.1)
            for name in "abcdef":
                stage.kill(name)

        began = trio.current_time()
        *results, _ = await gather(*[partial(handle.safe, "", 0.2)] * 80, kill_most)
        assert set(results) == {"g", "h"}
        assert trio.current_time() - began == pytest.approx(0.3)


async def test_a_request_that_kills_every_replica_fails_alone(autojump_clock):
    async with open_stage("abcde", max_ongoing=16) as stage:
        handle = runtime.with_key(await stage.warm_handle(), "all together")
        tags = ["x", "y", "poison", "z"]
        results = await gather(*(partial(handle.batch, tag) for tag in tags))
        death = results.pop(2)
        assert (type(death), death.may_have_run) == (actors.ActorDied, True)
        assert results == ["x", "y", "z"]
        assert len(routed(handle)) == 2


async def test_reruns_wait_when_the_routers_budget_is_spent(autojump_clock):
    async def replace(name, successor):
        await trio.sleep(0.1)
        await stage.add(successor, listed=False)
        stage.list(successor)
        stage.kill(name)

    waits = []
    async with open_stage("a", concurrency=50, max_ongoing=50) as stage:
        handle = await stage.warm_handle()
        for pair in itertools.pairwise("abcde"):
            began = trio.current_time()
            results = await gather(*[partial(handle.safe, "", 0.2)] * 50, partial(replace, *pair))
            assert not any(isinstance(result, Exception) for result in results)
            waits.append(trio.current_time() - began - 0.3)
    # A burst of 100; then each round earns 10 reruns with its requests, and ten with each second.
    assert waits == pytest.approx([0, 0, 2.4, 3.7], abs=0.15)


async def test_a_stream_moves_only_before_its_first_item(autojump_clock):
    async with open_stage("abc") as stage:
        handle = await stage.warm_handle()
        async with handle.count(1) as items:
            await trio.sleep(0.1)
            stage.kill(stage.starts[0][0])
            assert await anext(items) == 0
            stage.kill(stage.starts[1][0])
            with pytest.raises(actors.ActorDied):
                await anext(items)
        assert len(stage.starts) == 2


async def test_a_dependencys_death_is_not_taken_for_the_replicas(autojump_clock):
    async with open_stage("b") as stage:
        await stage.add("c", listed=False)
        handle = await stage.warm_handle()
        further = await stage.hosts["c"].spawn(type(stage.running_actors["c"].mailbox.instance), stage, "c")
        error, _ = await gather(partial(handle.relay, further, 5), partial(kill_after, stage, "c", 1))
        assert type(error) is actors.RemoteError
        assert type(error.__cause__) is actors.ActorDied
        assert routed(handle) == ["b"]


@pytest.mark.parametrize("seconds", [2, 20])
async def test_the_only_replica_is_taken_back_after_a_partition(autojump_clock, caplog, seconds):
    async with open_stage("a") as stage:
        handle = await stage.warm_handle()
        stage.network.partition("a")
        stage.network.cut("a")
        await trio.sleep(0.01)

        async def heal():
            await trio.sleep(seconds)
            stage.network.heal()

        assert await gather(handle.work, heal) == ["a", None]
    assert not burials(caplog)


async def test_a_silent_replica_is_set_aside_and_returns(autojump_clock, caplog):
    async with open_stage("ab") as stage:
        handle = await stage.warm_handle()
        stage.network.partition("a")
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(handle.work)
                await trio.sleep(0.1)
            with trio.fail_after(0.01):
                assert {await handle.work() for _ in range(20)} == {"b"}
            stage.network.heal()
        await trio.sleep(1)
        assert {await handle.work() for _ in range(20)} == {"a", "b"}
    assert not burials(caplog)


async def test_with_no_replica_left_a_call_ends_with_the_last_cause(autojump_clock):
    async with open_stage("a") as stage:
        handle = await stage.warm_handle()
        stage.kill("a")
        with trio.fail_after(32), pytest.raises(actors.ActorDied) as caught:
            await handle.work()
        assert (caught.value.cause, caught.value.may_have_run) == (SIGKILLED, False)
