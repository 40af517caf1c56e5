"""Deployments of real processes."""

import os
import time
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import pytest
import trio

import actors
import runtime
from tests.clusters import eventually, is_alive, open_rig, sigkill, wait_gone
from tests.runtime.cast import used


class Service(actors.Actor, concurrency=4):
    def __init__(self, version: str = "1", flaw: str = "", folder: Path | None = None):
        self.version, self.flaw, self.folder = version, flaw, folder
        if flaw == "constructor":
            raise RuntimeError("the weights are corrupt")

    @asynccontextmanager
    async def lifespan(self):
        async def crash_soon():
            await trio.sleep(0.2)
            raise RuntimeError("the weights are corrupt")

        async with actors.open_background() as nursery:
            if self.flaw == "soon after":
                nursery.start_soon(crash_soon)
            yield

    async def check_health(self):
        if self.flaw == "slow check":
            await trio.sleep(0.5)
            raise RuntimeError("the weights are corrupt")
        if self.folder and (self.folder / f"sick-{os.getpid()}").exists():
            raise ConnectionError("the database is gone")

    async def which(self, seconds: float = 0) -> tuple[str, int]:
        await trio.sleep(seconds)
        return self.version, os.getpid()

    @actors.idempotent
    async def safe(self) -> int:
        await trio.sleep(0.01)
        return os.getpid()

    async def once(self, tag: int) -> None:
        with (self.folder / "ran").open("a") as log:
            log.write(f"{tag}\n")
        await trio.sleep(0.01)

    async def until(self, flag: Path) -> int:
        """Runs until `flag` is removed, and says if it is cancelled."""
        flag.write_text(str(os.getpid()))
        try:
            await eventually(lambda: not flag.exists(), 100)
        except trio.Cancelled:
            flag.with_suffix(".cancelled").touch()
            raise
        return os.getpid()

    async def freeze_loop(self, flag: Path) -> None:
        flag.write_text(str(os.getpid()))
        while flag.exists():
            time.sleep(0.02)

    @actors.blocking
    def hang(self, flag: Path) -> None:
        flag.write_text(str(os.getpid()))
        time.sleep(600)


class Front(actors.Actor):
    def __init__(self, back: Service):
        self.back = back

    async def until(self, flag: Path) -> int:
        return await self.back.until(flag)


async def status_of(cluster, name="Service"):
    return next(each for each in (await cluster.status()).deployments if each.name == name)


async def replica_pids(cluster):
    return {each.pid for each in (await status_of(cluster)).replicas if each.state == "running"}


async def wait_for_replicas(cluster, count, without=()):
    async def found():
        pids = await replica_pids(cluster)
        return len(pids) == count and pids.isdisjoint(without) and (pids or True)

    return await eventually(found)


async def pid_in(flag):
    return int(await eventually(lambda: flag.exists() and flag.read_text()))


@asynccontextmanager
async def under_load(call, callers=6):
    """Any failed call fails the test."""
    results = []

    async def keep_calling():
        while True:
            results.append(await call())

    async with actors.open_background() as nursery:
        for _ in range(callers):
            nursery.start_soon(keep_calling)
        await eventually(lambda: results)
        yield results


async def test_replicas_spread_over_nodes_and_a_killed_one_is_replaced(cluster):
    service = await cluster.deploy(Service, replicas=2)
    assert len({each.node for each in (await status_of(cluster)).replicas}) == 2
    async with under_load(service.safe) as answers:
        victim = answers[0]
        sigkill(victim)
        pids = await wait_for_replicas(cluster, 2, without=[victim])
        await eventually(lambda: pids <= set(answers))


async def test_kills_under_load_fail_no_idempotent_request_and_repeat_no_other(cluster, tmp_path):
    service = await cluster.deploy(partial(Service, folder=tmp_path), replicas=3)
    tags, outcomes = iter(range(10**9)), {}

    async def call_once():
        tag = next(tags)
        try:
            await service.once(tag)
            outcomes[tag] = "ran"
        except actors.ActorDied as error:
            outcomes[tag] = "may have" if error.may_have_run else "did not"

    async with under_load(service.safe) as answers, under_load(call_once):
        for _ in range(6):
            sigkill(victim := answers[-1])
            pids = await wait_for_replicas(cluster, 3, without=[victim])
            answers.clear()
            await eventually(lambda: pids <= set(answers))  # noqa: B023
    runs = Counter(map(int, (tmp_path / "ran").read_text().split()))
    assert set(runs.values()) == {1}
    assert "did not" not in outcomes.values()
    assert all(tag in runs for tag, outcome in outcomes.items() if outcome == "ran")


async def test_the_same_again_changes_nothing_and_a_new_count_restarts_nothing(cluster):
    await cluster.deploy(Service, replicas=2)
    before = await replica_pids(cluster)
    await cluster.deploy(Service, replicas=2)
    assert await replica_pids(cluster) == before
    await cluster.deploy(Service, replicas=3)
    assert await replica_pids(cluster) > before
    await cluster.deploy(Service, replicas=1)
    assert len(await replica_pids(cluster)) == 1


async def test_a_rolling_update_fails_no_request(cluster):
    service = await cluster.deploy(Service, "1", replicas=2)
    old = await replica_pids(cluster)
    async with under_load(partial(service.which, 0.02)):
        await cluster.deploy(Service, "2", replicas=2, version="two")
        assert {(await service.which())[0] for _ in range(10)} == {"2"}
    assert not any(map(is_alive, old))
    assert (await status_of(cluster)).version.startswith("two+")


@pytest.mark.parametrize("flaw", ["constructor", "soon after", "slow check"])
async def test_a_bad_version_is_rolled_back_and_fails_no_request(cluster, flaw):
    service = await cluster.deploy(Service, "1", replicas=2)
    old = await replica_pids(cluster)
    async with under_load(partial(service.which, 0.02)) as answers:
        with pytest.raises(
            actors.SpawnFailed, match="(?s)Traceback.*test_deployments.py.*weights are corrupt"
        ):
            await cluster.deploy(Service, "2", flaw, replicas=2)
    assert {version for version, _ in answers} == {"1"}
    status = await status_of(cluster)
    assert (status.state, {each.pid for each in status.replicas}) == ("ready", old)


async def test_a_failed_or_cancelled_first_deploy_leaves_nothing(cluster):
    with pytest.raises(actors.SpawnFailed):
        await cluster.deploy(Service, "1", "constructor", resources={"CPU": 1})
    assert not (await cluster.status()).deployments
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(cluster.deploy, Service, replicas=2, resources={"left": 60}))
        await eventually(partial(used, cluster))

    async def nothing_left():
        status = await cluster.status()
        return not (status.deployments or status.demands or await used(cluster))

    await eventually(nothing_left)
    with pytest.raises(actors.ActorNotFound):
        await cluster.lookup(Service, "Service")


async def test_undeploy_calls_off_a_deploy_that_is_waiting_for_room(cluster):
    async def deploy():
        with pytest.raises(actors.SpawnFailed, match="stopped by request"):
            await cluster.deploy(Service, replicas=2, resources={"left": 60})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(deploy)
        await eventually(partial(used, cluster))
        await cluster.undeploy("Service")
    assert not (await cluster.status()).deployments


async def test_with_no_room_to_spare_a_rollout_needs_max_unavailable(cluster):
    deploy = partial(cluster.deploy, Service, replicas=2, resources={"left": 50})
    service = await deploy("1")
    with pytest.raises(actors.SpawnFailed, match="no replica became ready"):
        await deploy("2", start_timeout=0.5)
    async with under_load(service.which):
        await deploy("2", max_unavailable=1)
    assert (await service.which())[0] == "2"


async def test_undeploy_lets_running_requests_finish_but_only_for_so_long(cluster, tmp_path):
    service = await cluster.deploy(Service, drain_timeout=3)
    finishing, endless = tmp_path / "finishing", tmp_path / "endless"

    async def never_finishes():
        with pytest.raises(actors.ActorDied, match="stopped"):
            await service.until(endless)

    async def draining():
        return (await status_of(cluster)).replicas[0].state == "draining"

    async with trio.open_nursery() as nursery:
        nursery.start_soon(service.until, finishing)
        nursery.start_soon(never_finishes)
        pid = await pid_in(finishing)
        await pid_in(endless)
        nursery.start_soon(cluster.undeploy, "Service")
        await eventually(draining)
        finishing.unlink()
    assert not is_alive(pid)
    for gone in service.which, partial(cluster.undeploy, "Service"):
        with pytest.raises(actors.ActorNotFound):
            await gone()


async def test_a_replica_that_fails_its_health_check_is_replaced(cluster, tmp_path):
    await cluster.deploy(partial(Service, folder=tmp_path))
    [pid] = await replica_pids(cluster)
    (tmp_path / f"sick-{pid}").touch()
    await wait_for_replicas(cluster, 1, without=[pid])
    await wait_gone(pid)


async def test_stalled_replicas_get_no_traffic_and_return_or_are_replaced(tmp_path, no_leaks, capfd):
    async def only_the_healthy_one_answers():
        with trio.move_on_after(0.5):
            return {await service.safe() for _ in range(12)} == pids - {brief, endless}

    async with open_rig(tmp_path / "home", {"CPU": 1}, stall_timeout=8) as rig, rig.connect() as cluster:
        service = await cluster.deploy(Service, replicas=3)
        pids = await replica_pids(cluster)
        keyed = {}
        for key in map(str, range(1000)):
            keyed[await runtime.with_key(service, key).safe()] = runtime.with_key(service, key)
            if len(keyed) == 3:
                break
        brief, endless, _ = keyed
        await actors.tell(keyed[brief].freeze_loop, tmp_path / "brief")
        await actors.tell(keyed[endless].freeze_loop, tmp_path / "endless")
        await pid_in(tmp_path / "brief"), await pid_in(tmp_path / "endless")
        await eventually(only_the_healthy_one_answers)
        (tmp_path / "brief").unlink()
        async with under_load(service.safe) as answers:
            assert brief in await wait_for_replicas(cluster, 3, without=[endless])
            await eventually(lambda: brief in answers)
        await wait_gone(endless)
    assert "in freeze_loop" in capfd.readouterr().err


async def test_a_blocking_handler_that_hangs_after_its_caller_left_costs_its_replica(tmp_path, no_leaks):
    async with open_rig(tmp_path / "home", {"CPU": 1}, stall_timeout=2) as rig, rig.connect() as cluster:
        service = await cluster.deploy(Service)
        async with actors.open_background() as nursery:
            nursery.start_soon(service.hang, tmp_path / "flag")
            pid = await pid_in(tmp_path / "flag")
        await wait_gone(pid)
        assert await service.safe() != pid


async def test_autoscale_goes_up_down_to_zero_and_back(cluster):
    service = await cluster.deploy(Service, replicas=runtime.Autoscale(0, 3, 2, down_after=1))
    async with under_load(partial(service.which, 0.2), callers=10):
        await wait_for_replicas(cluster, 3)
    await wait_for_replicas(cluster, 0)
    assert (await service.which())[0] == "1"


async def test_status_says_when_concurrency_one_makes_a_queue(cluster):
    async def note():
        return (await status_of(cluster)).note

    service = await cluster.deploy(Service, concurrency=1)
    async with under_load(partial(service.which, 0.2)):
        assert "concurrency=1" in await eventually(note)


async def test_handles_compose_and_cancellation_flows_down(cluster, tmp_path):
    async with cluster.open_pool(Service, replicas=2) as back, cluster.open_pool(Front, back) as front:
        async with actors.open_background() as nursery:
            nursery.start_soon(front.until, tmp_path / "flag")
            pid = await pid_in(tmp_path / "flag")
        await eventually((tmp_path / "flag.cancelled").exists)
    assert not is_alive(pid)
    assert not (await cluster.status()).deployments


async def test_a_cancelled_pool_does_not_drain(cluster, tmp_path):
    with trio.CancelScope() as scope:
        async with cluster.open_pool(Service) as pool:
            await actors.tell(pool.until, tmp_path / "flag")
            pid = await pid_in(tmp_path / "flag")
            scope.cancel()
    assert not is_alive(pid)


async def test_a_handle_is_not_one_actor_and_names_are_shared_with_actors(cluster):
    service = await cluster.deploy(Service)
    for operation in actors.stop, actors.kill, actors.info:
        with pytest.raises(TypeError, match="undeploy"):
            await operation(service)
    with pytest.raises(actors.NameTaken):
        await cluster.spawn(Service, name="Service")
    await cluster.spawn(Service, name="single")
    with pytest.raises(actors.NameTaken):
        await cluster.deploy(Service, name="single")


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"replicas": 0}, ValueError, "replicas"),
        ({"replicas": 10**9}, ValueError, "replicas must be at most"),
        ({"replica": 2}, TypeError, "no option 'replica'"),
        ({"num_replicas": 2}, TypeError, "pass replicas"),
        ({"replicas": {"min_replicas": 1}}, ValueError, "runtime.Autoscale"),
        ({"max_ongoing": 0}, ValueError, "max_ongoing"),
        ({"route": "/x"}, ValueError, "@runtime.endpoint"),
        ({"resources": {"GPU": 1}}, runtime.Infeasible, "GPU"),
    ],
)
async def test_bad_options_are_explained(cluster, options, error, text):
    with pytest.raises(error, match=text):
        await cluster.deploy(Service, **options)
    assert not (await cluster.status()).deployments
