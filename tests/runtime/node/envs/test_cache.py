"""What is kept and what goes: on a node's disk, and in the head's store."""

import os
import subprocess
import sys
from types import SimpleNamespace

import trio.testing

import actors
from runtime.model._bundle import CodePath, bundle_of
from runtime.model._env_spec import EnvSpec, Packages
from runtime.model._jobs import JobRecord, JobStatus
from runtime.model._specs import ActorSpec, Program
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import Versions
from runtime.node.envs._bundles import Bundles
from runtime.node.envs._cache import Cache
from tests.runtime.head.storage.stores import spawn_store


def fill(folder, keys):
    for age, key in enumerate(keys):
        (folder / key).mkdir()
        (folder / key / "file").write_bytes(b"x" * 100)
        os.utime(folder / key, (age, age))


async def test_the_least_recently_used_go_first_and_the_pinned_never(tmp_path):
    fill(tmp_path, "abcde")
    cache = Cache(tmp_path, 300)
    with cache.pinned("b", "holder"):
        pass
    with cache.pinned("a", "holder"):
        assert await cache.tidy() == ["c", "d"]
        # Another process's view: it has nothing but the disk to go by.
        assert await Cache(tmp_path, 1).tidy() == ["e", "b"]
    assert await Cache(tmp_path, 1).tidy() == ["a"]
    assert not list(tmp_path.glob(".*/*"))


async def test_a_holder_has_one_pin_however_often_it_asks(tmp_path):
    fill(tmp_path, "a")
    cache = Cache(tmp_path, 1)
    with cache.pinned("a", "one"), cache.pinned("a", "one"):
        with cache.pinned("a", "other"):
            assert len(list(tmp_path.glob(".pins/*"))) == 2
        assert await cache.tidy() == []


async def test_the_pins_and_drafts_of_a_dead_process_count_for_nothing(tmp_path):
    fill(tmp_path, "a")
    code = """
import os, pathlib, sys
from runtime.node.envs._cache import Cache
cache = Cache(pathlib.Path(sys.argv[1]), 1)
with cache.pinned("a", "holder"), cache._try_draft("b"):
    os._exit(0)
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert len(list(tmp_path.glob(".*/*"))) == 2
    cache = Cache(tmp_path, 1)
    async with cache.open_draft("c") as draft:
        assert await cache.tidy() == ["a"]
        assert draft.is_dir()
    assert not list(tmp_path.glob(".*/*"))


async def test_a_fetch_waits_while_tidying_has_its_new_draft(tmp_path, nursery):
    bundle = bundle_of({"file": b"text"})

    async def read_code(digest):
        return bundle

    cache = Cache(tmp_path, 1)
    bundles = Bundles(SimpleNamespace(read_code=read_code), cache, nursery)

    async def have_draft(task_status):
        with cache._try_draft(f"{bundle.digest}-{bundles._holder}"):
            task_status.started()
            await trio.testing.wait_all_tasks_blocked()

    await nursery.start(have_draft)
    async with bundles.hold([bundle.digest]):
        assert (tmp_path / bundle.digest / "file").read_bytes() == b"text"


async def test_the_store_keeps_files_in_use_through_pruning_and_a_restart(tmp_path, supervisor):
    bundles = [bundle_of({"file": b"%d" % number}) for number in range(50)]
    digests = [each.digest for each in bundles]

    def program(first):
        code, working_dir, modules, wheels = digests[first : first + 4]
        env = EnvSpec(Packages(("a",), wheels=wheels), {}, working_dir, modules)
        return Program("m:A", CodePath("m", "A", code), None, 1.0, env=env)

    store = await spawn_store(supervisor, tmp_path / "store")
    await store.add_actor(ActorSpec("id", "label", program(0)))
    await store.put_deployment(Versions(DeploymentSpec("name", program(4), 1, 1, 1, 1)))
    await store.put_job(JobRecord(JobStatus("id", ["true"], 0.0), program(8)))
    await actors.stop(store)
    store = await spawn_store(supervisor, tmp_path / "store")
    assert not await store.has_code(digests[12])
    for bundle in bundles:
        await store.put_code(bundle)
    assert [each for each in digests if not await store.read_code(each)] == digests[13:-32]
