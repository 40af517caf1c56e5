"""A new node agent's word that an earlier one is gone."""

from runtime.services._membership import MembershipService


async def test_a_successor_cannot_have_a_living_agent_declared_dead(cluster):
    session = cluster._session
    membership = MembershipService.at(session.endpoint, session.head)
    before = [info for info, state in await membership.nodes() if state == "alive"]
    # A copied or shared home can name an agent that still runs.
    await membership.succeed(before[0].id, [before[1].address], "")
    assert [info for info, state in await membership.nodes() if state == "alive"] == before
