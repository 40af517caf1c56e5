"""Timers and posts, on a simulated cluster."""

import pytest
import trio

from runtime import Autoscale, BacklogStatus, with_key
from tests.runtime.scripted import scripted
from tests.runtime.worker.keyed.cast import Listener, Room, noted


@scripted
async def test_a_timer_fires_once_on_time_unless_it_is_replaced_cancelled_or_deleted(stage, cluster):
    rooms = await cluster.deploy(Room, replicas=2)
    lobby, gone = with_key(rooms, "lobby"), with_key(rooms, "gone")
    await gone.remind("a", 5, "deleted")
    await gone.clear()
    await lobby.remind("a", 5, "replaced")
    await lobby.remind("b", 5, "cancelled")
    await lobby.remind("c", 1, "fetched while the turn that cancels it runs")
    await lobby.remind("c", None, pause=2)
    await lobby.remind("b", None)
    set_at = trio.current_time()
    await lobby.remind("a", 7, "rung")
    await trio.sleep(20)
    [(text, time)] = noted("ring")
    assert (text, await lobby.history()) == ("rung", ["rung"])
    assert 7 <= time - set_at < 7.1


@scripted
async def test_a_timer_wakes_a_deployment_that_has_no_replicas(stage, cluster):
    lobby = with_key(await cluster.deploy(Room, replicas=Autoscale(0, 2, 10, down_after=2)), "lobby")
    await lobby.remind("a", 20, "rung")
    await trio.sleep(15)
    assert not stage.workers()
    await trio.sleep(6)
    assert len(noted("ring")) == 1
    assert await lobby.history() == ["rung"]


@scripted
async def test_a_failing_timer_backs_off_and_blocks_nothing(stage, cluster):
    lobby = with_key(await cluster.deploy(Room), "lobby")
    await lobby.remind("a", 0, "broken")
    await lobby.remind("b", 1, "rung")
    await trio.sleep(30)
    times = [time for text, time in noted("ring") if text == "broken"]
    assert 5 <= len(times) <= 7 and times[-1] - times[-2] > 4
    assert await lobby.say("hi") == 2
    [status] = (await cluster.status()).deployments
    assert (status.state, status.backlog) == ("degraded", BacklogStatus(timers=1, failing=1))
    assert "'a' at the key 'lobby' keeps failing: ValueError: the bell is broken;" in status.note
    await lobby.remind("a", None)
    assert (await cluster.status()).deployments[0].state == "ready"


@scripted
async def test_a_timer_that_kills_its_replica_backs_off_too(stage, cluster):
    lobby = with_key(await cluster.deploy(Room), "lobby")
    await lobby.remind("a", 1, "fatal")
    await trio.sleep(40)
    assert 4 <= len(noted("ring")) <= 9
    assert await lobby.say("hi") == 1
    assert (await cluster.status()).deployments[0].backlog.failing == 1


@pytest.mark.parametrize("deployment", ["rooms", "archive"])
@scripted
async def test_posts_commit_once_and_in_order_though_replicas_die(stage, cluster, deployment):
    rooms = await cluster.deploy(Room, name="rooms", replicas=2)
    receiver = with_key(await cluster.deploy(Room, name=deployment, replicas=2), "receiver")
    texts = [str(number) for number in range(300)]
    for start in range(0, 300, 100):
        await with_key(rooms, "sender").pass_on(deployment, "receiver", texts[start : start + 100])
        await trio.sleep(0.05)
        for worker in stage.world.workers():
            worker.kill()
    await trio.sleep(20)
    assert await receiver.history() == texts


@scripted
async def test_a_post_wakes_its_receiver_at_once(stage, cluster):
    rooms = await cluster.deploy(Room, name="rooms", replicas=4)
    await trio.sleep(1)
    for key in "abcdef":
        await with_key(rooms, "sender").pass_on("rooms", key, ["hi"])
    await trio.sleep(0.1)
    assert len(noted("say")) == 6


@scripted
async def test_another_receiver_gets_a_post_at_least_once(stage, cluster):
    lobby = with_key(await cluster.deploy(Room), "lobby")
    await lobby.report_to(await cluster.spawn(Listener))
    await trio.sleep(20)
    assert noted("heard") == [("lobby",)] * 2
