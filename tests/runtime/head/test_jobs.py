"""Jobs on clusters of real processes."""

import dataclasses
import sys
from pathlib import Path

import pytest

import runtime
from actors import Stopped
from runtime.client import _jobs as _client
from runtime.client.observe._survey import survey
from runtime.model._needs import Needs
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone, walk

SCRIPT = """
import os, pathlib, sys, trio, actors, runtime

class Witness(actors.Actor):
    async def report(self) -> str:
        return f"{os.getpid()} {os.environ['SECRET']} {pathlib.Path('data.txt').read_text()}"

async def main():
    async with runtime.connect() as cluster:
        owned = await cluster.spawn(Witness, name="owned-by-job")
        kept = await cluster.spawn(Witness, name="left-by-job", detached=True)
        print(await owned.report(), await kept.report(), sys.prefix)
        await trio.sleep_forever()

if __name__ == "__main__":
    trio.run(main)
"""


async def submit(cluster, script, resources=None, **options):
    return await _client.submit(
        cluster._session, ["sh", "-c", script], needs=Needs(resources or {}), **options
    )


async def output_of(cluster, id, follow=False):
    pieces = []
    await _client.read_output(cluster._session, id, pieces.append, follow=follow)
    return b"".join(pieces).decode()


async def first_line(cluster, id):
    async def find():
        text = await output_of(cluster, id)
        return text.partition("\n")[0].split() if "\n" in text else None

    return await eventually(find, 90)


async def stop(cluster, id):
    await cluster._session.jobs.request_stop(id)
    return await cluster._session.jobs.wait_ended(id)


def until_exists(path):
    return f"while [ ! -e {path} ]; do sleep 0.05; done"


async def test_it_is_retried_until_it_succeeds_and_its_output_is_kept_in_order(cluster, tmp_path):
    script = f"echo out; echo err >&2; [ -e {tmp_path}/ran ] || {{ touch {tmp_path}/ran; exit 3; }}"
    id = await submit(cluster, script, retries=5)
    followed = await output_of(cluster, id, follow=True)
    assert followed == "out\nerr\n--- attempt 2 of 6, after: process exited with code 3\nout\nerr\n"
    assert await output_of(cluster, id[:8]) == followed
    status = await cluster._session.jobs.status(id)
    assert (status.state, status.exit_code, status.attempt, status.note) == ("succeeded", 0, 2, "")
    assert status in await cluster._session.jobs.listing()


async def test_a_command_that_is_not_there(cluster):
    id = await _client.submit(cluster._session, ["no-such-program"], needs=Needs())
    assert "Cannot run 'no-such-program'" in await output_of(cluster, id, follow=True)
    assert (await cluster._session.jobs.status(id)).exit_code == 127


async def test_its_daemons_end_with_it_and_the_token_stays_out_of_its_log(cluster):
    id = await submit(cluster, "setsid sleep 600 & echo $! $RUNTIME_TOKEN $RUNTIME_JOB_ID")
    pid, *rest = (await output_of(cluster, id, follow=True)).split()
    assert rest == ["[token]", id]
    assert not is_alive(int(pid))


async def test_it_reserves_resources_and_stop_lets_it_save_its_work(cluster):
    with pytest.raises(runtime.Infeasible, match="101 left"):
        await submit(cluster, "true", {"left": 101})
    inner = "trap 'sleep 0.2; echo saved; exit' TERM; echo up; while :; do sleep 0.05; done"
    holder = await submit(cluster, f'sh -c "{inner}" 2>/dev/null; true', {"left": 100}, retries=3)
    await first_line(cluster, holder)
    waiter = await submit(cluster, "echo ran", {"left": 1})
    assert (await cluster.status()).used["left"] == 100
    never_ran = await stop(cluster, waiter)
    assert (never_ran.state, never_ran.started_at) == ("stopped", None)
    stopped = await stop(cluster, holder)
    assert (stopped.state, stopped.exit_code, stopped.attempt) == ("stopped", 143, 1)
    assert await output_of(cluster, holder) == "up\nsaved\n"
    assert (await cluster.status()).used["left"] == 0


async def test_its_actors_have_its_environment_and_end_with_it_unless_detached(cluster, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "main.py").write_text(SCRIPT)
    (folder / "data.txt").write_text("shipped")
    env = runtime.Env(working_dir=folder, env_vars={"SECRET": "hunter2"})
    id = await submit(cluster, "python main.py", env=env)
    owned, *seen, kept, _, _, prefix = await first_line(cluster, id)
    try:
        assert seen == ["hunter2", "shipped"]
        assert Path(prefix) == Path(sys.prefix)
        [jobs] = [each for each in walk(await survey(cluster._session)) if each.label.startswith("Jobs")]
        [job] = [each for each in jobs.children if each.label == f"Job({id})"]
        assert "Witness(owned-by-job)" in [each.label for each in walk(job.children)]
        status = await stop(cluster, id)
        assert (is_alive(int(owned)), is_alive(int(kept))) == (False, True)
        assert status.env_vars == ["SECRET"]
        assert "hunter2" not in str(dataclasses.asdict(status))
    finally:
        await cluster._session.directory.retire((await cluster._session.directory.lookup("left-by-job")).id)


async def test_one_that_is_ended_early_has_not_succeeded_whatever_it_exits_with(cluster):
    id = await submit(cluster, "trap 'exit 0' TERM; echo up; sleep 600 & wait")
    await first_line(cluster, id)
    await cluster._session.directory.request_end(f"{id}-1", Stopped("supervisor"))
    status = await cluster._session.jobs.wait_ended(id)
    assert (status.state, status.exit_code) == ("failed", 143)


async def test_a_killed_runner_takes_its_command_along(cluster):
    id = await submit(cluster, "echo $$ $PPID; exec sleep 600")
    command, runner = map(int, await first_line(cluster, id))
    sigkill(runner)
    status = await cluster._session.jobs.wait_ended(id)
    assert (status.state, status.exit_code) == ("failed", None)
    assert "signal 9" in status.note
    await wait_gone(command)


async def test_jobs_survive_the_head_and_are_retried_after_their_node(tmp_path, no_leaks):
    async with open_rig(tmp_path / "home", {"slot": 1}) as rig:
        async with rig.connect() as cluster:
            lasting = await submit(cluster, "echo $$; exec sleep 600", retries=1)
            script = f"echo $$; {until_exists(tmp_path / 'go')}; echo unseen; exit 7"
            ending = await submit(cluster, script, {"slot": 1})
            [lasting_pid], [ending_pid] = (
                await first_line(cluster, lasting),
                await first_line(cluster, ending),
            )
            queued = await submit(cluster, "echo once", {"slot": 1})
            await rig.kill_head()
            (tmp_path / "go").touch()
            await wait_gone(int(ending_pid))
            await rig.start_head()

        async with rig.connect() as cluster:
            jobs = cluster._session.jobs
            assert await output_of(cluster, ending, follow=True) == f"{ending_pid}\nunseen\n"
            assert await output_of(cluster, queued, follow=True) == "once\n"
            assert [(each.state, each.exit_code, each.attempt) for each in await jobs.listing()] == [
                ("running", None, 1),
                ("failed", 7, 1),
                ("succeeded", 0, 1),
            ]
            assert is_alive(int(lasting_pid))

            rig.nodes[0].kill()
            await wait_gone(int(lasting_pid))
            await rig.add_node({})

            async def ran_again():
                return len((await output_of(cluster, lasting)).splitlines()) == 3

            await eventually(ran_again, 90)
            assert "attempt 2 of 2, after: node" in await output_of(cluster, lasting)
            assert (await stop(cluster, lasting)).state == "stopped"
