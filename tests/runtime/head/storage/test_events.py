"""The journal of events, and what a real cluster puts in it."""

import pytest
import trio
import trio.testing

import actors
from runtime.head.storage import _events
from runtime.head.storage._events import EventLog, Journal, record_event, use_journal
from runtime.services._observing import EventLogService
from tests.runtime.cast import Counter
from tests.runtime.head.storage.stores import run_sql, spawn_store


async def test_the_latest_events_and_their_numbers_pass_to_a_head_on_another_machine(
    place, supervisor, tmp_path, monkeypatch
):
    monkeypatch.setattr(_events, "EVENTS_KEPT", 4)
    with use_journal(Journal(tmp_path, 1000)) as first:
        store = await spawn_store(supervisor, place, journal=first)
        log = await supervisor.spawn(EventLog, first)
        for number in range(20):
            record_event("node", "n", f"line\nbreak\0 {number}", detail="\ud800")
            if number % 7 == 0:
                assert (await log.read(0, False))[-1].number == number + 1
        await actors.stop(store)
    (tmp_path / "other").mkdir()
    with use_journal(Journal(tmp_path / "other", 1000)) as second:
        record_event("head", "head", "back")
        await spawn_store(supervisor, place, journal=second)
    *before, last = await (await supervisor.spawn(EventLog, second)).read(0, False)
    assert [each.number for each in first.events] == [17, 18, 19, 20]
    assert before == first.events[1:]
    assert (last.number, last.text) == (21, "back")
    assert run_sql(place, "SELECT count(*) FROM head_events") == [(4,)]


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
            await spawn_store(supervisor, tmp_path / "store", journal=journal)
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
