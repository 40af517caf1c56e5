"""A deployment's actor just after a restart of the head."""

from types import SimpleNamespace

import pytest
import trio

import actors
from actors.testing import open_network
from runtime import Settings
from runtime.head.serving._deployment import Deployment
from runtime.model._specs import ReplicaRole


class HeadWithAReplicaWaitingForRoom:
    async def read_deployment(self, name):
        return None

    def __init__(self, actor_count):
        self.actor_count = actor_count

    async def count_actors(self):
        return self.actor_count

    async def replicas_of(self, deployment):
        return {"r": ("r", ReplicaRole("model", "v", 1, 8))}

    async def locate(self, id, after):
        await trio.sleep_forever()

    async def request_end(self, id, cause):
        pass


@pytest.mark.parametrize(("actor_count", "seconds"), [(1, 10), (5000, 60)])
async def test_a_replica_that_does_not_turn_up_delays_routing_updates_only_once(
    autojump_clock, actor_count, seconds
):
    head, settings = HeadWithAReplicaWaitingForRoom(actor_count), Settings()
    async with open_network() as network, actors.open_supervisor() as supervisor:
        services = SimpleNamespace(endpoint=network.endpoint, settings=settings, store=head)
        deployment = await supervisor.spawn(Deployment, "model", services, head)
        began = trio.current_time()
        for _ in range(3):
            await deployment.watch("an older stamp")
        assert seconds <= trio.current_time() - began < seconds + settings.node_timeout
