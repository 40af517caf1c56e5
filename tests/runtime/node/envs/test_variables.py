"""`env_vars`, through every way of starting work."""

import traceback

import pytest

import actors
from runtime import Env
from tests.runtime.node.envs.cast import Fussy, Probe, evaluate

BOTH = "os.environ.get('A'), os.environ.get('B')"


async def test_every_way_of_starting_work_sets_them_before_any_import(cluster):
    env = Env(env_vars={"SEEN_AT_IMPORT": "é 1"})
    assert await (await cluster.spawn(Probe, env=env)).evaluate("SEEN_AT_IMPORT") == "é 1"
    async with cluster.open_supervisor() as supervisor:
        assert await (await supervisor.spawn(Probe, env=env)).evaluate("SEEN_AT_IMPORT") == "é 1"
    async with cluster.open_pool(Probe, env=env) as pool:
        assert await pool.evaluate("SEEN_AT_IMPORT") == "é 1"
    async with cluster.map(evaluate, ["SEEN_AT_IMPORT"], env=env) as results:
        assert [each async for each in results] == ["é 1"]
    assert await cluster.run(evaluate, "SEEN_AT_IMPORT", env=env) == "é 1"
    assert await cluster.run(evaluate, "SEEN_AT_IMPORT") is None


async def test_children_inherit_and_override(cluster):
    parent = await cluster.spawn(Probe, env=Env(env_vars={"A": "1", "B": "2"}))
    assert await parent.ask_child(None, BOTH) == ("1", "2")
    assert await parent.ask_child({"env_vars": {"B": "3"}}, BOTH) == ("1", "3")
    assert await parent.ask_child({"env_vars": {"A": None}}, BOTH) == (None, "2")
    assert await parent.ask_child_of_new_connection(BOTH) == ("1", "2")


async def test_a_deployment_rolls_just_when_its_environment_changes(cluster):
    seen = []
    for value in "112":
        handle = await cluster.deploy(Probe, env=Env(env_vars={"A": value}))
        seen.append(await handle.evaluate("os.environ['A'], os.getpid()"))
    assert seen[0] == seen[1]
    assert seen[2][0] == "2"


def test_no_value_is_shown():
    env = Env(pip=["a @ https://me:hunter2@example.invalid/a.whl?key=hunter2"], env_vars={"KEY": "hunter2"})
    assert "KEY" in repr(env) and "example.invalid" in repr(env)
    assert "hunter2" not in repr(env)
    for variables in {"KEY": b"hunter2"}, {"KEY=hunter2": ""}, {"KEY": "hunter2\0"}, ["KEY=hunter2"]:
        with pytest.raises((TypeError, ValueError), match="env_vars") as caught:
            Env(env_vars=variables)
        assert "hunter2" not in str(caught.value)


# Other tests write their own secret to the logs of the shared cluster, so this one must differ.
@pytest.mark.parametrize("value", ["swordfish", "BEGIN KEY\nswordfish\\\n"], ids=["plain", "escaped"])
async def test_a_failed_start_does_not_repeat_a_value(cluster, shared_cluster, value):
    env = Env(env_vars={"KEY": value})
    with pytest.raises(actors.SpawnFailed, match=r"invalid literal.*\*\*\*") as caught:
        await cluster.spawn(Fussy, env=env)
    logs = [path.read_text() for path in shared_cluster.home.logs.glob("*.log")]
    assert "swordfish" not in str([*logs, *traceback.format_exception(caught.value)])


async def test_a_mapping_is_not_an_env(cluster):
    with pytest.raises(TypeError, match=r"runtime\.Env"):
        await cluster.spawn(Probe, env={"pip": ["emoji"]})
