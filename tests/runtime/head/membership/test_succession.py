"""The moment between a node agent's death and the head's verdict on it."""

import trio

from runtime.services._membership import MembershipService
from tests.runtime.scripted import Tally, node_states, scripted


@scripted
async def test_a_spawn_just_after_an_agents_death_goes_to_a_living_node(stage, cluster):
    machines = []

    async def spawn():
        machines.append(await stage.machine_of(await cluster.spawn(Tally, resources={"CPU": 1})))

    await trio.sleep(2)
    stage.simulated.nodes["b"].kill()
    await trio.sleep(0.05)
    assert "dead" not in await node_states(cluster)
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(spawn)
    assert machines == ["a"] * 4
    assert (await cluster.status()).used["CPU"] == 4


async def test_a_successor_cannot_have_a_living_agent_declared_dead(cluster):
    session = cluster._session
    membership = MembershipService.at(session.endpoint, session.head)
    before = [info for info, state in await membership.nodes() if state == "alive"]
    # A copied or shared home can name an agent that still runs.
    await membership.succeed(before[0].id, [before[1].address], "")
    assert [info for info, state in await membership.nodes() if state == "alive"] == before
