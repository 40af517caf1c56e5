"""Canaries, rollbacks and user_config, on a whole simulated cluster and a mock clock."""

import itertools
import math
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import numpy
import pytest
import trio

import actors
import runtime
from runtime.client.session._session import current_session
from runtime.services._observing import EventLogService
from tests.simulation.history import Crash
from tests.simulation.scenario import simulate


class World:
    """What the replicas share with the test, as they run in its process."""

    def __init__(self):
        self.failing = set()
        """The versions whose requests fail."""
        self.hanging = set()
        self.numbers = itertools.count()
        self.refusers = set()
        self.offers = []


@dataclass
class Limits:
    most: int
    flaw: str = ""


class Model(actors.Actor, concurrency=8):
    world: World

    def __init__(self, version: str, size: int = 0):
        if version == "broken":
            raise RuntimeError("the weights are corrupt")
        self.version, self.most, self.id = version, None, next(self.world.numbers)

    async def reconfigure(self, config: Limits) -> None:
        self.world.offers.append((self.id, config.most))
        self.most = config.most
        await trio.sleep(1000 if config.flaw == "hangs" else 0.05)
        if config.flaw == "refused" or (config.flaw == "for some" and self.id in self.world.refusers):
            raise ValueError("that is too many")
        if config.flaw == "kills":
            actors.exit()
            await trio.sleep(1000)

    @actors.idempotent
    async def ask(self, seconds: float = 0) -> tuple[str, int | None, int]:
        await trio.sleep(1000 if self.version in self.world.hanging else seconds)
        if self.version == "deadly":
            actors.exit(ValueError("the request was too much"))
            await trio.sleep(1000)
        if self.version in self.world.failing:
            raise ConnectionError("the database is gone")
        return self.version, self.most, self.id


class Stage:
    def __init__(self, simulation, cluster):
        self.simulation, self.cluster = simulation, cluster
        self.world = Model.world

    async def deploy(self, version, **options):
        self.model = await self.cluster.deploy(Model, version, name="m", **options)

    async def status(self):
        [found] = (await self.cluster.status()).deployments
        return found

    async def replicas(self):
        return {each.id for each in (await self.status()).replicas}

    async def events(self):
        session = current_session()
        return [each.text for each in await EventLogService.at(session.endpoint, session.head).read(0, False)]

    async def by_key(self, count=60):
        await trio.sleep(0.1)  # for the router to get the latest table
        return [await runtime.with_key(self.model, str(key)).ask() for key in range(count)]

    async def serving(self):
        return {(version, most) for version, most, _ in await self.by_key(30)}

    async def restart_head(self):
        self.simulation.head.kill()
        await trio.sleep(0.1)
        self.simulation.start_head()
        await trio.sleep(2)

    @asynccontextmanager
    async def traffic(self, rate=30, seconds=0.0, patience=math.inf):
        seen = Counter()

        async def ask():
            try:
                with trio.move_on_after(patience):
                    seen[(await self.model.ask(seconds))[0]] += 1
            except (actors.RemoteError, actors.ActorUnreachable):
                seen["failed"] += 1

        async def keep_asking():
            while True:
                nursery.start_soon(ask)
                await trio.sleep(1 / rate)

        async with actors.open_background() as nursery:
            nursery.start_soon(keep_asking)
            yield seen


def simulated(script):
    def test(tmp_path, monkeypatch, case):
        async def run(simulation):
            async def main(process):
                async with simulation.connect(process) as cluster:
                    stage = Stage(simulation, cluster)
                    stage.patch = monkeypatch.setattr
                    await script(stage, *case)
                    finished.append(True)

            simulation.add_node("node0", 4, seat=2)
            with trio.fail_after(300):
                await simulation.world.start("client0", main).wait()

        finished = []
        monkeypatch.setattr(Model, "world", World(), raising=False)
        errors = [event.what for event in simulate(0, run, tmp_path) if isinstance(event, Crash)]
        crashes = [each for each in errors if not each.startswith(("Model.ask failed", "m("))]
        assert not crashes, crashes[0]
        assert finished

    return test


@pytest.fixture
def case():
    return ()


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=str)


@simulated
async def test_a_canary_keeps_its_keys_through_a_new_share_a_head_restart_and_its_promotion(stage):
    async def keys_of_canary():
        return {key for key, (version, *_) in enumerate(await stage.by_key(100)) if version == "2"}

    await stage.deploy("1", replicas=3)
    old = await stage.replicas()
    await stage.deploy("2", canary=0.2)
    first, everyone = await keys_of_canary(), await stage.replicas()
    assert 8 <= len(first) <= 35
    assert len(everyone - old) == 1
    await stage.restart_head()
    status = await stage.status()
    assert (status.state, status.target, status.canary_share) == ("ready", 4, 0.2)
    assert {each.version for each in status.replicas} == {status.version, status.canary_version}
    assert (await keys_of_canary(), await stage.replicas()) == (first, everyone)

    await stage.deploy("2", canary=0.6)
    assert len(await stage.replicas() - everyone) == 1
    moved = await keys_of_canary()
    assert moved > first
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stage.cluster.promote, "m")
        while len(moved) < 100:
            earlier, moved = moved, await keys_of_canary()
            assert earlier <= moved
    assert len(await stage.replicas()) == 3
    assert await stage.replicas() & everyone == everyone - old
    with pytest.raises(actors.ActorNotFound, match="no canary"):
        await stage.cluster.promote("m")


@simulated
async def test_rollback_ends_a_canary_and_then_goes_back_through_versions_and_settings(stage):
    await stage.deploy("1")
    await stage.deploy("1", user_config=Limits(1))
    await stage.deploy("1", user_config=Limits(2))
    await stage.deploy("2")
    await stage.deploy("2", replicas=2)
    await stage.deploy("3", canary=0.5)
    assert await stage.serving() == {("2", 2), ("3", 2)}
    await stage.restart_head()
    for expected in ("2", 2), ("1", 2), ("1", 1), ("1", None):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(stage.cluster.rollback, "m")
            nursery.start_soon(stage.cluster.rollback, "m")
        assert (await stage.serving(), len(await stage.replicas())) == ({expected}, 2)
    with pytest.raises(actors.ActorNotFound, match="no version from before"):
        await stage.cluster.rollback("m")
    for request in stage.cluster.rollback, stage.cluster.promote:
        with pytest.raises(actors.ActorNotFound, match="no deployment named 'x'"):
            await request("x")
    with pytest.raises(actors.ActorNotFound, match="for a canary to run beside"):
        await stage.cluster.deploy(Model, "1", name="x", canary=0.1)
    assert (await stage.status()).name == "m"


@cases((1.0,), (2.3,))
@simulated
async def test_a_rollback_goes_back_once_wherever_the_head_dies_in_it(stage, when):
    for version in "123":
        await stage.deploy(version)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stage.model.ask, 3)
        nursery.start_soon(stage.cluster.rollback, "m")
        await trio.sleep(when)
        await stage.restart_head()
    assert await stage.serving() == {("2", None)}


@simulated
async def test_a_rollout_that_begins_again_after_a_head_restart_fails_no_request(stage):
    await stage.deploy("1", user_config=Limits(1))
    async with stage.traffic(10) as seen, trio.open_nursery() as nursery:
        nursery.start_soon(stage.deploy, "2")
        await trio.sleep(1)
        await stage.restart_head()
    assert set(seen) == {"1", "2"}


@cases((0.5, {}), (3.5, {}), (3.5, {"resources": {"seat": 1}, "max_unavailable": 1}))
@simulated
async def test_rollback_during_a_rollout_calls_it_off(stage, when, options):
    async def deploy():
        with pytest.raises(actors.SpawnFailed, match="rolled back by request"):
            await stage.deploy("2", replicas=2, **options)

    await stage.deploy("0")
    await stage.deploy("1", replicas=2, resources=options.get("resources"))
    async with stage.traffic(10) as seen, trio.open_nursery() as nursery:
        nursery.start_soon(deploy)
        await trio.sleep(when)
        await stage.cluster.rollback("m")
        assert await stage.serving() == {("1", None)}
    assert ("2" in seen) == (when > 2)
    assert len(await stage.replicas()) == 2


@cases((30, {}), (2, {}), (30, {"max_unavailable": 1}))
@simulated
async def test_a_rollout_whose_requests_fail_is_rolled_back_with_the_evidence(stage, rate, options):
    stage.world.failing = {"2"}
    await stage.deploy("1")
    old = await stage.replicas()
    async with stage.traffic(rate):
        await trio.sleep(2)
        with pytest.raises(actors.SpawnFailed, match=r"rolled back by itself.* failed \d+ of \d+ requests"):
            await stage.deploy("2", **options)
    assert options or await stage.replicas() == old
    await trio.sleep(1)
    assert await stage.serving() == {("1", None)}
    assert any("rolled back by itself" in each and " of " in each for each in await stage.events())


@simulated
async def test_a_version_that_dies_is_rolled_back_though_retries_hide_that_from_callers(stage):
    await stage.deploy("1")
    async with stage.traffic(5) as seen:
        with pytest.raises(actors.SpawnFailed, match="died 3 times.*the request was too much"):
            await stage.deploy("deadly")
    assert set(seen) == {"1"}


@simulated
async def test_a_canary_that_turns_bad_is_rolled_back_but_not_for_a_failure_that_both_share(stage):
    await stage.deploy("1")
    async with stage.traffic() as seen:
        stage.world.failing = {"1", "2"}
        await stage.deploy("2")
        await stage.deploy("1", canary=0.3)
        for failing in set(), {"1", "2"}, {"2"}:
            stage.world.failing = failing
            await trio.sleep(4)
        assert (await stage.status()).canary_version
        await stage.restart_head()
        stage.world.failing = {"1"}
        await trio.sleep(4)
        seen.clear()
        await trio.sleep(1)
    assert set(seen) == {"2"}
    assert ((await stage.status()).canary_version, len(await stage.replicas())) == (None, 1)
    [event] = [each for each in await stage.events() if "by itself" in each]
    assert "requests (100%)" in event


@simulated
async def test_a_promotion_that_fails_ends_the_canary_too(stage):
    stage.world.failing = {"2"}
    await stage.deploy("1", replicas=2)
    await stage.deploy("2", canary=0.01)
    async with stage.traffic():
        with pytest.raises(actors.SpawnFailed, match="rolled back by itself"):
            await stage.cluster.promote("m")
    assert await stage.serving() == {("1", None)}
    assert (await stage.status()).canary_version is None


@simulated
async def test_a_canary_that_cannot_start_leaves_the_one_before(stage):
    await stage.deploy("1")
    await stage.deploy("2", canary=0.5)
    with pytest.raises(actors.SpawnFailed, match="weights are corrupt"):
        await stage.deploy("broken", canary=0.5)
    await trio.sleep(1)
    assert await stage.serving() == {("1", None), ("2", None)}


@simulated
async def test_each_version_scales_with_its_own_load_and_keeps_a_replica(stage):
    async def counts():
        status = await stage.status()
        found = Counter(each.version for each in status.replicas)
        return found[status.version], found[status.canary_version]

    await stage.deploy("1", replicas=runtime.Autoscale(0, 8, 2, down_after=1))
    await stage.deploy("2", canary=0.25)
    async with stage.traffic(12, seconds=1):
        await trio.sleep(6)
        current, canary = await counts()
        assert 4 <= current <= 6
        assert 1 <= canary <= 3
    await trio.sleep(5)
    assert await counts() == (1, 1)
    await stage.cluster.rollback("m")
    await trio.sleep(3)
    assert not await stage.replicas()
    with pytest.raises(actors.SpawnFailed, match="too many"):
        await stage.deploy("1", replicas=runtime.Autoscale(0, 8, 2), user_config=Limits(9, "refused"))


@simulated
async def test_user_config_reaches_present_and_future_replicas_with_no_restart(stage):
    await stage.deploy("1", replicas=2, user_config=Limits(1))
    first = await stage.replicas()
    await stage.deploy("1", replicas=2, user_config={"most": 2})
    assert await stage.serving() == {("1", 2)}
    await stage.restart_head()
    await stage.deploy("1", replicas=3)
    assert await stage.replicas() > first
    async with stage.traffic():
        stage.simulation.world.workers()[0].kill()
        await trio.sleep(1)
    assert await stage.serving() == {("1", 2)}
    assert Counter(most for _, most in stage.world.offers) == {1: 2, 2: 4}

    await stage.deploy("1", user_config=Limits(3), canary=0.5)
    assert await stage.serving() == {("1", 2), ("1", 3)}
    await stage.cluster.promote("m")
    promoted = await stage.replicas()
    await stage.deploy("1", replicas=3, user_config=Limits(3))
    assert (await stage.serving(), await stage.replicas()) == ({("1", 3)}, promoted)


@cases(*itertools.product(["refused", "for some", "hangs", "kills"], [Limits(1), None]))
@simulated
async def test_a_user_config_that_a_replica_refuses_changes_nothing(stage, flaw, config):
    await stage.deploy("1", replicas=3, user_config=config)
    before = await stage.replicas()
    stage.world.refusers = {max(id for *_, id in await stage.by_key(30))}
    with pytest.raises(actors.SpawnFailed, match="too many" if flaw in ("refused", "for some") else None):
        await stage.deploy("1", replicas=3, user_config=Limits(9, flaw))
    assert await stage.serving() == {("1", config and 1)}
    if flaw != "for some":
        assert sum(most == 9 for _, most in stage.world.offers) == 1
    if flaw == "refused" or (config and flaw != "kills"):
        assert await stage.replicas() == before
    await stage.deploy("1", replicas=4)
    assert await stage.serving() == {("1", config and 1)}


@simulated
async def test_a_user_config_that_the_head_did_not_store_is_taken_back(stage):
    await stage.deploy("1", replicas=2, user_config=Limits(1))
    async with actors.open_background() as nursery:
        nursery.start_soon(partial(stage.deploy, "1", replicas=2, user_config=Limits(2)))
        while len(stage.world.offers) < 4:  # noqa: ASYNC110
            await trio.sleep(0.001)
        stage.simulation.head.kill()
    await stage.restart_head()
    assert await stage.serving() == {("1", 1)}


@simulated
async def test_deploys_say_when_they_change_nothing_or_overlap(stage):
    warnings = []
    stage.patch("runtime.client._deploying.logger.warning", lambda _, line: warnings.append(line))
    await stage.deploy("1")
    events = await stage.events()
    await stage.cluster.deploy(partial(Model, version="1"), name="m")
    assert await stage.events() == events
    async with trio.open_nursery() as nursery:
        nursery.start_soon(stage.deploy, "2")
        await trio.sleep(0.5)
        nursery.start_soon(stage.deploy, "3")
    replaced, second = warnings
    assert f"asks for version {(await stage.status()).version}" in replaced
    assert "came first" in second


@cases((None,), (0.3,))
@simulated
async def test_a_version_that_only_hangs_is_rolled_back_though_its_callers_give_up_first(stage, canary):
    stage.world.hanging = {"2"}
    await stage.deploy("1")
    # A patient caller soon has the new version's only place, so the others give up in the router's queue.
    async with stage.traffic(10, patience=0.6), stage.traffic(4):
        with suppress(actors.SpawnFailed):
            await stage.deploy("2", canary=canary, max_ongoing=1, drain_timeout=1)
        await trio.sleep(8 if canary else 0)
    [event] = [each for each in await stage.events() if "by itself" in each]
    assert "callers gave up" in event
    assert await stage.serving() == {("1", None)}


@simulated
async def test_callers_that_give_up_on_both_versions_or_at_once_count_against_neither(stage):
    await stage.deploy("1")
    await stage.deploy("2", canary=0.5)
    keys = {version: str(key) for key, (version, *_) in enumerate(await stage.by_key(10))}
    async with stage.traffic(10, seconds=5, patience=0.6):
        await trio.sleep(4)
    for _ in range(40):
        await runtime.with_key(stage.model, keys["1"]).ask(0.1)
        with trio.move_on_after(0.02):
            await runtime.with_key(stage.model, keys["2"]).ask(0.1)
    await trio.sleep(1)
    assert (await stage.status()).canary_version


@simulated
async def test_a_librarys_setting_is_part_of_the_version(stage):
    await stage.deploy("1")
    old = await stage.replicas()
    with numpy.errstate(divide="raise"):
        await stage.deploy("1")
    assert await stage.replicas() != old
