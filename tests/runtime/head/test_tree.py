"""Which of the head's actors restart when one of them crashes."""

from contextlib import nullcontext
from unittest import mock

import pytest
import trio

from runtime.client.observe._asking import registry_at
from runtime.client.observe._log_reader import LogReader
from runtime.client.observe._survey import survey
from runtime.client.session._session import current_session
from runtime.services._membership import MembershipService
from runtime.services._observing import LogKeeperService
from tests.runtime.scripted import Tally, node_states, scripted
from tests.simulation.determinism import _CrashRecorder

CORE = {"store", "scheduler", "membership", "leases", "directory", "controller", "dependents"}
DEPENDENTS = {"jobs", "autoscaler", "head"}
OBSERVERS = {"logs", "events", "requests", "metrics"}


async def actors_of_the_head():
    [head, *_] = await survey(current_session())
    branches = [each for child in head.children for each in (child, *child.children)]
    by_name = {each.label.partition("(")[2].rstrip(")"): each for each in branches}
    return {name: by_name[name] for name in CORE | DEPENDENTS | OBSERVERS}


async def crash(branch):
    session = current_session()
    await registry_at(session.endpoint, session.head).kill(branch.id, None)


@pytest.mark.parametrize("name", sorted(CORE | DEPENDENTS | OBSERVERS))
@scripted
async def test_a_crash_restarts_only_what_depends_on_it(stage, cluster, name):
    tally, model = await cluster.spawn(Tally, name="tally"), await cluster.deploy(Tally, name="model")
    assert (await tally.add(), await model.add()) == (1, 1)
    before = await actors_of_the_head()
    # An actor of the core that is waiting for the one that dies crashes too, which is no flaw here.
    with mock.patch.object(_CrashRecorder, "emit") if name in CORE else nullcontext():
        await crash(before[name])
        await trio.sleep(15)
    after = await actors_of_the_head()

    restarted = {each for each in after if after[each].id != before[each].id or after[each].restarts}
    assert restarted == (CORE | DEPENDENTS if name in CORE else {name})
    assert await node_states(cluster) == ["alive", "alive"]
    assert await (await cluster.lookup(Tally, "tally")).add() == 2
    assert await (await cluster.lookup(Tally, "model")).add() == 2
    assert await (await cluster.spawn(Tally)).add() == 1
    assert await current_session().jobs.listing() == []


@scripted
async def test_a_log_keeper_that_keeps_crashing_does_not_end_the_head(stage, cluster):
    keeper = (await actors_of_the_head())["logs"]
    for count in range(1, 11):
        await crash(keeper)
        while (after := await actors_of_the_head())["logs"].restarts < count:  # noqa: ASYNC110
            await trio.sleep(0.1)
    assert after["directory"].restarts == 0


@scripted
async def test_logs_are_read_from_another_keeper_and_a_missing_one_is_named(stage, cluster):
    session = current_session()
    [first, second] = [info for info, _ in await MembershipService.at(session.endpoint, session.head).nodes()]
    assert first.beside_head

    async def unanswered_after_stopping(daemon):
        registry = registry_at(session.endpoint, daemon)
        [keeper] = [each for each in await registry.summarize() if each.label == "LogKeeper(logs)"]
        await registry.stop(keeper.id, True)
        reader = LogReader(session.endpoint, session.head, "head")
        await reader.read()
        return reader.unanswered

    assert await unanswered_after_stopping(session.head) == []
    assert await unanswered_after_stopping(second.address) == [f"the log keeper of node {second.id}"]


@scripted
async def test_a_nodes_log_keeper_that_keeps_crashing_does_not_end_its_workers(stage, cluster):
    session = current_session()
    tally = await cluster.spawn(Tally)
    await tally.add()
    for info, _ in await MembershipService.at(session.endpoint, session.head).nodes():
        registry = registry_at(session.endpoint, info.address)
        [keeper] = [each for each in await registry.summarize() if each.label == "LogKeeper(logs)"]
        for _ in range(6):
            await registry.kill(keeper.id, None)
            await LogKeeperService.at(session.endpoint, info.address).folder()
    assert await tally.add() == 2
