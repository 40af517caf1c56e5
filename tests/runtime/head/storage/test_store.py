"""The head's store, on both databases."""

from dataclasses import replace

import pytest

import actors
import runtime.testing
from runtime.head.storage import _store
from runtime.head.storage._store import Store
from runtime.model._bundle import CodePath, bundle_of
from runtime.model._env_spec import EnvSpec
from runtime.model._jobs import JobRecord, JobStatus, Output
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Program
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import Versions
from runtime.store._head_records import EndedActor, StoredActor
from tests.clusters import eventually
from tests.runtime.head.storage.stores import (
    SECRET,
    contents_of,
    fill,
    read_everything,
    setup_of,
    spawn_store,
    take_over,
)

PROGRAM = Program("Class", CodePath("module", "Class", None), b"", 1.0)


class Named(actors.Actor): ...


@pytest.mark.parametrize(
    "name", ["nul\0 %s ? {x} '\ud800", "".join(str(n**7) for n in range(2000))], ids=["odd", "long"]
)
async def test_any_text_is_a_name(place, supervisor, name):
    store = await spawn_store(supervisor, place)
    spec, versions = (
        ActorSpec("id", name, PROGRAM, name=name),
        Versions(DeploymentSpec(name, PROGRAM, 1, 1, 1, 1)),
    )
    await store.add_actor(spec)
    await store.update_actor("id", name, 3, Grant("node", ()), True, None)
    await store.end_actor("id", actors.Killed())
    await store.end_actor("id", actors.Stopped())
    for node in "one", "two", "one":
        await store.add_loss(name, node)
    await store.put_deployment(versions)
    assert await store.read_actors() == [StoredActor(spec, 3, Grant("node", ()), True, None, actors.Killed())]
    assert await store.read_names() == [(name, 3)]
    assert await store.read_losses(name) == ["one", "two"]
    assert await store.read_deployment(name) == versions
    assert await store.read_deployment(name[:-1]) is None
    await store.remove_actor(EndedActor(spec, 3, True, actors.Killed(), None))
    ended = EndedActor(
        replace(spec, program=replace(PROGRAM, arguments=None)), 3, True, actors.Killed(), None
    )
    assert (await store.read_actors(), await store.read_ended_actors()) == ([], [ended])


async def test_large_values_go_in_and_come_out(place, supervisor):
    store = await spawn_store(supervisor, place)
    bundle = bundle_of({"big": bytes(range(256)) * 2**16})
    await store.put_code(bundle)
    assert await store.read_code(bundle.digest) == bundle
    for start in range(0, 2**20, 2**18):
        await store.add_job_output("job", Output(start, bundle.files["big"][: 2**18]), 2**24)
    assert await store.read_job_output("job", 1, 2**18) == Output(1, bundle.files["big"][1 : 2**19])


async def test_the_numbers_of_dropped_names_stay_as_a_floor(place, supervisor, monkeypatch):
    monkeypatch.setattr(_store, "_NAMES_KEPT", 2)
    monkeypatch.setattr(_store, "_SAVES_PER_TRIM", 2)
    store = await spawn_store(supervisor, place)
    await store.update_actor("id", "ended", 7, None, True, None)
    for incarnation in range(1, 6):
        await store.update_actor("id", "busy", incarnation, None, True, None)
    assert (await store.read_names(), await store.read_floor()) == ([("ended", 7), ("busy", 5)], 0)
    for name in "abc":
        await store.update_actor("id", name, 1, None, True, None)
    assert (await store.read_names(), await store.read_floor()) == ([("b", 1), ("c", 1)], 7)


async def test_a_write_of_an_earlier_epoch_changes_nothing_and_never_returns(place, supervisor, caplog):
    old = await spawn_store(supervisor, place, first := take_over(place))
    assert await old.begin_epoch() == first
    await old.add_dead_node("before")
    new = await spawn_store(supervisor, place, second := take_over(place))
    assert second > first

    async def write(method, *args):
        await method(*args)
        raise AssertionError("it was acknowledged")

    async with actors.open_background() as nursery:
        nursery.start_soon(write, old.check_epoch)
        nursery.start_soon(write, old.add_dead_node, "after")
        await eventually(lambda: "a later head has taken over" in caplog.text)
        await new.check_epoch()
        await new.add_dead_node("new")
        assert await new.read_dead_nodes() == ["before", "new"]
    await actors.kill(old)


async def test_env_vars_are_encrypted_and_follow_a_change_of_token(place, supervisor):
    store = await supervisor.spawn(Store, setup_of(place, "first"))
    await fill(store)
    before = await read_everything(store)
    assert SECRET.encode() not in contents_of(place)
    await actors.stop(store)
    with pytest.raises(actors.SpawnFailed, match="another token; .* set RUNTIME_PREVIOUS_TOKEN"):
        await supervisor.spawn(Store, setup_of(place, "second"))
    await actors.stop(await supervisor.spawn(Store, setup_of(place, "second", "first")))
    after = await read_everything(await supervisor.spawn(Store, setup_of(place, "second")))
    assert after == before
    assert after["earlier"].program.env.variables == {"KEY": SECRET}


async def test_a_store_without_env_vars_opens_with_any_token(place, supervisor):
    store = await supervisor.spawn(Store, setup_of(place, "first"))
    await store.put_job(job := JobRecord(JobStatus("job", ["true"], 0.0), replace(PROGRAM, env=EnvSpec())))
    await actors.stop(store)
    assert await (await supervisor.spawn(Store, setup_of(place, "second"))).read_jobs() == [(job, 0)]


async def test_a_jobs_output_is_read_up_to_a_gap_and_loses_its_start(place, supervisor):
    store = await spawn_store(supervisor, place)
    for offset, data in (0, b"old"), (3, b"abc"), (6, b"def"), (12, b"xyz"):
        await store.add_job_output("a", Output(offset, data), 12)
    assert await store.read_job_output("a", 0, 100) == Output(3, b"abcdef")
    assert await store.read_job_output("a", 4, 1) == Output(4, b"bc")
    assert await store.read_job_output("a", 9, 100) == Output(12, b"xyz")
    assert await store.read_job_output("a", 15, 100) == Output(15, b"")


async def test_a_dropped_name_goes_on_from_its_number_under_the_next_head(autojump_clock, monkeypatch):
    monkeypatch.setattr(_store, "_NAMES_KEPT", 2)
    monkeypatch.setattr(_store, "_SAVES_PER_TRIM", 2)

    async def run_once(name):
        ref = await cluster.spawn(Named, name=name)
        incarnation = (await actors.info(ref)).incarnation
        await actors.stop(ref)
        return incarnation

    async with runtime.testing.open_simulated_cluster(nodes=1) as cluster:
        assert [await run_once(name) for name in "aaabcd"] == [1, 2, 3, 1, 1, 1]
        cluster.restart("head")
        assert await run_once("a") == 4
