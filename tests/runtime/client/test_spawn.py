"""Spawning on a healthy cluster: names, resources, owners and output."""

import os
import traceback
from functools import partial

import pytest
import trio
import trio.testing

import actors
import runtime
from runtime.client.observe._survey import survey
from tests.clusters import eventually, is_alive, sigkill, wait_gone, walk
from tests.runtime.cast import Counter, Diarist, events, pids, used


async def test_an_actor_gets_a_process_of_its_own_and_its_arguments(cluster):
    counter = await cluster.spawn(partial(Counter, start=10))
    assert await counter.add() == 11
    about = await actors.info(counter)
    assert about.pid == await counter.pid() != os.getpid()
    assert about.node in {node.id for node in (await cluster.status()).nodes}


@pytest.mark.parametrize(
    ("args", "options", "error", "text"),
    [
        (("ten",), {}, actors.EncodingError, "start"),
        ((1, 2), {}, TypeError, "Counter"),
        ((), {"restart": "always"}, ValueError, "permanent"),
        ((), {"resources": {"CPU": -1}}, ValueError, "CPU"),
        ((), {"resources": {"CPU": 1e308}}, ValueError, "CPU"),
        ((), {"resources": {"cpu": 1}}, runtime.Infeasible, "did you mean 'CPU'"),
        ((), {"resources": {"left": 1, "right": 1}}, runtime.Infeasible, "no node can hold"),
        ((), {"name": "a\nb"}, ValueError, "printable"),
        ((), {"name": "a", "get_existing": True}, ValueError, "detached=True"),
    ],
)
async def test_bad_spawns_are_explained(cluster, args, options, error, text):
    with pytest.raises(error, match=text):
        await cluster.spawn(Counter, *args, **options)


async def test_names_are_unique_and_their_incarnations_only_rise(cluster):
    first = await cluster.spawn(Counter, 5, name="unique", restart="permanent")
    assert await (await cluster.lookup(Counter, "unique")).add() == 6
    with pytest.raises(actors.NameTaken):
        await cluster.spawn(Counter, name="unique")
    with pytest.raises(TypeError, match="not a Diarist"):
        await cluster.lookup(Diarist, "unique")
    await actors.kill(first)
    last = (await actors.info(first)).incarnation
    await actors.stop(first)
    with pytest.raises(actors.ActorNotFound):
        await cluster.lookup(Counter, "unique")
    second = await cluster.spawn(Counter, name="unique")
    assert (await actors.info(second)).incarnation == last + 1
    assert second != first


async def test_get_or_create_is_atomic_and_detached_actors_outlive_their_creator(cluster, shared_cluster):
    refs = []

    async def get_or_create():
        async with shared_cluster.connect() as other:
            counter = await other.spawn(Counter, name="shared", detached=True, get_existing=True)
            refs.append(await counter.add())

    async with trio.open_nursery() as nursery:
        for _ in range(6):
            nursery.start_soon(get_or_create)
    assert sorted(refs) == [1, 2, 3, 4, 5, 6]
    survivor = await cluster.lookup(Counter, "shared")
    assert await survivor.add() == 7
    await actors.stop(survivor)


async def test_an_actor_waits_for_resources_and_status_says_so(cluster):
    holder = await cluster.spawn(Counter, resources={"left": 99.9})
    async with trio.open_nursery() as nursery:
        nursery.start_soon(partial(cluster.spawn, Counter, name="waiter", resources={"left": 0.2}))

        async def demands():
            return (await cluster.status()).demands

        assert await eventually(demands) == [runtime.Demand({"left": 0.2}, 1, "busy")]
        await actors.stop(holder)
    assert await used(cluster) == 0.2
    assert not await demands()


async def test_a_temporary_actor_stays_dead_and_its_cause_is_typed(cluster):
    counter = await cluster.spawn(Counter)
    with pytest.raises(actors.ActorDied) as first:
        await counter.exit(7)
    assert (first.value.cause, first.value.may_have_run) == (actors.ProcessExited(code=7), True)
    with pytest.raises(actors.ActorDied) as second:
        await counter.add()
    assert (second.value.cause, second.value.may_have_run) == (actors.ProcessExited(code=7), False)


async def test_sigkill_fails_the_running_call_and_the_queued_ones_go_to_the_next_incarnation(
    cluster, tmp_path
):
    counter = await cluster.spawn(Counter, restart="permanent")
    pid, results = await counter.pid(), []

    async def running():
        with pytest.raises(actors.ActorDied) as caught:
            await counter.wait_for_ever(tmp_path / "running")
        results.append((caught.value.cause, caught.value.may_have_run))

    async def queued():
        results.append(await counter.add())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(running)
        await eventually((tmp_path / "running").exists)
        for _ in range(3):
            nursery.start_soon(queued)
        await trio.testing.wait_all_tasks_blocked()
        sigkill(pid)
    assert results[0] == (actors.ProcessExited(signal=9), True)
    assert sorted(results[1:]) == [1, 2, 3]


async def test_each_child_has_its_own_budget(cluster):
    fragile = await cluster.spawn(Counter, restart="permanent", max_restarts=2)
    bystander = await cluster.spawn(Counter, restart="permanent")
    for _ in range(3):
        await actors.kill(fragile)
    with pytest.raises(actors.ActorDied, match="killed"):
        await fragile.add()
    assert (await actors.info(bystander)).incarnation == 1


async def test_leaving_the_block_stops_its_actors_in_reverse(shared_cluster, no_leaks, tmp_path):
    diary = tmp_path / "diary"
    async with shared_cluster.connect() as cluster:
        for name in "abc":
            await cluster.spawn(Diarist, diary, name)
    assert events(diary)[3:] == ["c stopped", "b stopped", "a stopped"]
    assert not any(map(is_alive, pids(diary)))


async def test_a_cancelled_block_kills_its_actors(shared_cluster, no_leaks, tmp_path):
    diary = tmp_path / "diary"
    with trio.CancelScope() as scope:
        async with shared_cluster.connect() as cluster:
            await cluster.spawn(Diarist, diary, "a")
            scope.cancel()
            await trio.sleep_forever()
    assert events(diary) == ["a starting"]
    assert not any(map(is_alive, pids(diary)))


async def test_an_actors_children_and_subprocesses_go_with_it(cluster):
    parent = await cluster.spawn(Counter)
    child = await parent.spawn_child()
    doomed = [await child.pid(), await parent.start_subprocess()]
    id = (await actors.info(parent)).id
    [branch] = [each for each in walk(await survey(cluster._session)) if each.id == id]
    assert doomed[0] in [each.pid for each in branch.children]
    sigkill(await parent.pid())
    assert await actors.wait_dead(child) == actors.Killed()
    await wait_gone(*doomed)


@pytest.mark.parametrize(
    ("start", "text"),
    [("raising", "(?s)KeyError.*cast.py"), ("exiting", "(?s)exited with code 3.*my last words")],
)
async def test_a_failed_start_says_why_and_leaves_nothing(cluster, tmp_path, start, text):
    with pytest.raises(actors.SpawnFailed, match=text) as caught:
        await cluster.spawn(
            Diarist, tmp_path / "diary", "a", start, name="n", restart="permanent", resources={"CPU": 1}
        )
    assert isinstance(caught.value.__cause__, KeyError) == (start == "raising")
    assert "".join(traceback.format_exception(caught.value)).count("cast.py") == (start == "raising")
    assert events(tmp_path / "diary") == ["a starting"]
    assert await used(cluster) == 0
    await cluster.spawn(Counter, name="n")


async def test_a_module_that_exits_on_import_in_the_worker(cluster, tmp_path, monkeypatch):
    (tmp_path / "fickle.py").write_text(
        "import os, sys, actors\n"
        f"if os.getpid() != {os.getpid()}:\n"
        "    print('no GPU here', file=sys.stderr)\n"
        "    os._exit(4)\n"
        "class Fickle(actors.Actor): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(actors.SpawnFailed, match="(?s)code 4.*no GPU here"):
        await cluster.spawn(__import__("fickle").Fickle)


async def test_prints_and_logs_reach_the_owner_and_a_file(cluster, shared_cluster, capfd):
    counter = await cluster.spawn(Counter, name="../talker")
    await counter.say("hi \x1b[2J")
    await actors.stop(counter)
    out, err = capfd.readouterr()
    assert out == "[Counter(../talker)] hi \\x1b[2J\n"
    assert "[Counter(../talker)] INFO app: logged hi" in err
    assert "[Counter(../talker)] from below Python" in err
    [log] = shared_cluster.home.logs.glob("*talker*")
    assert "from below Python" in log.read_text()


async def test_no_cluster_and_a_wrong_token(shared_cluster, no_leaks):
    with pytest.raises(runtime.NoCluster, match="runtime start"):
        async with runtime.connect():
            pass
    with trio.socket.socket() as unused:
        await unused.bind(("127.0.0.1", 0))
        with pytest.raises(runtime.NoCluster, match="nothing is listening"):
            async with runtime.connect(f"ws://127.0.0.1:{unused.getsockname()[1]}"):
                pass
    for token in "wrong", None:
        with pytest.raises(actors.Unauthorized):
            async with runtime.connect(shared_cluster.url, token=token):
                pass
    with pytest.raises(ValueError, match="ws://HOST:PORT"):
        async with runtime.connect("localhost:80"):
            pass
