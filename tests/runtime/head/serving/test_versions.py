"""What is kept of a deployment's versions, and what a deploy may ask for."""

from dataclasses import replace
from pathlib import Path

import pytest

import actors
from runtime.model._bundle import CodePath, bundle_of
from runtime.model._env_spec import EnvSpec
from runtime.model._specs import Program
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import DeploymentSpec
from runtime.model.serving._versions import (
    Deploy,
    Versions,
    after_deploy,
    after_rollback,
    describe_differences,
)
from tests.runtime.head.storage import test_sqlite_file
from tests.runtime.head.storage.stores import spawn_store


def spec_of(code, token=None, env=None):
    program = Program("m:A", CodePath("m", "A", code), None, 1.0, env=env)
    return DeploymentSpec("name", program, 1, 1, 1, 1, exposure=Exposure("/a", {}, token_hash=token))


async def test_the_files_of_a_canary_and_of_the_last_five_versions_are_kept(supervisor, tmp_path):
    bundles = [bundle_of({"file": b"%d" % number}) for number in range(60)]
    digests = [each.digest for each in bundles]
    specs = [spec_of(digests[2 * n], env=EnvSpec(working_dir=digests[2 * n + 1])) for n in range(8)]
    store, versions = await spawn_store(supervisor, tmp_path / "store"), None
    for spec in specs:
        versions = after_deploy(versions, Deploy("id", spec, 0.5 if spec is specs[-1] else None))
        await store.put_deployment(versions)
    await actors.stop(store)
    store = await spawn_store(supervisor, tmp_path / "store")
    assert await store.read_deployment("name") == Versions(specs[6], specs[7], 0.5, depth=6)
    assert [await store.read_earlier("name", depth) for depth in range(7)] == [None, *specs[1:6], None]
    for bundle in bundles:
        await store.put_code(bundle)
    assert [each for each in digests if await store.read_code(each)] == [*digests[2:16], *digests[-32:]]


async def test_what_an_earlier_release_stored_keeps_its_replicas_and_can_be_returned_to(supervisor, tmp_path):
    test_sqlite_file.write(
        tmp_path / "store", Path(test_sqlite_file.__file__).with_name("schema_1.sql").read_text()
    )
    store = await spawn_store(supervisor, tmp_path / "store")
    [before] = await store.read_deployments()
    old = before.current
    again = replace(old, program=replace(old.program, digests={"code": "digested in the new way"}))
    after = after_deploy(before, Deploy("id", again))
    assert (after.current.revision, describe_differences(before, after)) == (old.revision, ())
    await store.put_deployment(after_deploy(before, Deploy("id", replace(again, version="2"))))
    assert await store.read_earlier(old.name, 0) == old


def test_a_rollback_does_not_revive_a_token_that_has_since_been_replaced():
    first = spec_of("1", "first")
    second = after_deploy(Versions(first), Deploy("id", spec_of("2", "came with 2")))
    rotated = after_deploy(second, Deploy("id", spec_of("2", "rotated")))
    assert describe_differences(second, rotated) == ("bearer_token",)
    assert after_rollback(second, first).current == first
    assert after_rollback(rotated, first).current == spec_of("1", "rotated")
    assert after_rollback(second, spec_of("1")).current == spec_of("1", "came with 2")


class Plain(actors.Actor):
    def __init__(self, data: bytes = b""): ...


class Tunable(Plain):
    async def reconfigure(self, config: bytes) -> None: ...


@pytest.mark.parametrize(
    ("arguments", "options", "error", "text"),
    [
        *(([Plain], {"canary": each}, ValueError, "above 0 and below 1") for each in (0, 1, True, "0.1")),
        ([Plain], {"user_config": {}}, TypeError, "Plain has none that takes one argument"),
        ([Tunable], {"user_config": "text"}, actors.EncodingError, "user_config: expected bytes"),
        ([Plain, bytes(200_000)], {}, actors.EncodingError, "load large data in the constructor"),
        ([Tunable, bytes(50_000)], {"user_config": bytes(50_000)}, actors.EncodingError, "the user_config"),
    ],
)
async def test_what_cannot_be_deployed_is_refused_before_it_starts(
    cluster, monkeypatch, arguments, options, error, text
):
    monkeypatch.setattr("runtime.client.session._session.MAX_PROGRAM_BYTES", 100_000)
    with pytest.raises(error, match=text):
        await cluster.deploy(*arguments, **options)
    assert not (await cluster.status()).deployments
