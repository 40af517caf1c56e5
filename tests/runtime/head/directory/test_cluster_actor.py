"""What the head makes of an actor that it finds in its store."""

import trio

import actors
from runtime.head.directory._cluster_actor import ClusterActor
from runtime.model._bundle import CodePath
from runtime.model._specs import ActorSpec, Program
from runtime.store._head_records import StoredActor


async def test_a_death_from_before_the_heads_restart_is_still_reported(autojump_clock):
    spec = ActorSpec("id", "A", Program("app:A", CodePath("app", "A", None), None, 5), restart=None)
    actor = ClusterActor.recover(StoredActor(spec, incarnation=2, grant=None, has_run=True), None)
    with trio.fail_after(60):
        assert await actor.wait_dead(2) == actors.ProcessExited()
