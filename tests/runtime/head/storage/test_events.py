"""The journal of events, and what a real cluster puts in it."""

import pytest
import trio
import trio.testing

import actors
from runtime.head.storage import _events
from runtime.head.storage._events import EventLog, Journal, record_event, use_journal
from runtime.services._observing import EventLogService
from tests.runtime.cast import Counter


def test_the_latest_events_outlive_the_head_and_a_torn_line(tmp_path, monkeypatch):
    monkeypatch.setattr(_events, "EVENTS_KEPT", 4)
    with use_journal(Journal(tmp_path, 1000)) as first:
        for number in range(20):
            record_event("node", "n", f"line\nbreak {number}", detail="\ud800")
    with (tmp_path / "events.log").open("a") as file:
        file.write('{"number": 21, "ti')
    with use_journal(Journal(tmp_path, 1000)):
        record_event("head", "head", "back")
    *before, last = Journal(tmp_path, 1000).events
    assert [each.number for each in first.events] == [17, 18, 19, 20]
    assert before == list(first.events)[-2:]
    assert (last.number, last.text) == (21, "back")


def test_a_crash_loop_pushes_out_only_its_own_events(tmp_path, monkeypatch):
    monkeypatch.setattr(_events, "EVENTS_KEPT", 4)
    monkeypatch.setattr(_events, "_KEPT_PER_SUBJECT", 2)
    with use_journal(Journal(tmp_path, 10_000)) as journal:
        for subject in "node", *["loop"] * 9:
            record_event("actor", subject, "died")
    assert [each.number for each in journal.events] == [1, 9, 10]


async def test_a_follower_waits_and_copes_with_a_head_that_has_forgotten(tmp_path):
    async def record_later():
        await trio.testing.wait_all_tasks_blocked()
        record_event("head", "head", "up")

    with use_journal(Journal(tmp_path, 1000)) as journal:
        async with actors.open_supervisor() as supervisor, actors.open_background() as nursery:
            log = await supervisor.spawn(EventLog, journal)
            nursery.start_soon(record_later)
            assert [each.text for each in await log.read(500, True)] == ["up"]
            assert await log.read(1, False) == []


async def test_deaths_restarts_and_rollouts_are_recorded(cluster):
    session = cluster._session
    log = EventLogService.at(session.endpoint, session.head)
    counter = await cluster.spawn(Counter, name="mortal", restart="permanent")
    with pytest.raises(actors.ActorDied):
        await counter.exit(3)
    await counter.pid()
    await cluster.deploy(Counter, name="recorded")
    await cluster.undeploy("recorded")
    events = await log.read(0, False)

    died, restarted = (each for each in events if each.subject == "Counter(mortal)")
    assert (died.level, died.text) == (
        "warning",
        "Counter(mortal) (incarnation 1) died: process exited with code 3",
    )
    assert "has restarted" in restarted.text
    assert [each.text.split()[2:4] for each in events if each.subject == "recorded"] == [
        ["is", "rolling"],
        ["is", "serving"],
        ["was", "removed"],
    ]
