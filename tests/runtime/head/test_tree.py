"""Which of the head's actors restart when one of them crashes."""

from contextlib import nullcontext
from unittest import mock

import pytest
import trio

from runtime.client.observe._asking import registry_at
from runtime.client.observe._survey import survey
from runtime.client.session._session import current_session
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
