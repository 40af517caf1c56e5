"""Reading actors' logs."""

import pytest

import actors
from actors.wire import Address
from runtime import Settings
from runtime.base.logs._files import LogWriter
from runtime.client.observe import _log_folder
from runtime.client.observe._log_reader import LogReader
from runtime.daemon._log_keeper import LogKeeper
from tests.clusters import eventually
from tests.runtime.cast import Counter, Diarist


async def test_a_log_is_followed_and_outlives_its_actor(cluster):
    session = cluster._session
    counter = await cluster.spawn(Counter, name="followed", resources={"right": 1})
    reader, lines = LogReader(session.endpoint, session.head, "followed"), []

    async def heard():
        lines.extend(line for passage in await reader.read() for line in passage.lines)
        return "first" in lines

    await counter.say("first")
    await eventually(heard)
    id = (await actors.info(counter)).id
    await actors.kill(counter)
    await heard()
    assert lines.count("first") == 1
    [last] = await LogReader(session.endpoint, session.head, id[:6], 1).read_to_end()
    assert (last.label, last.lines) == ("Counter(followed)", ["--- incarnation 1 died: killed"])


async def test_a_failed_start_leaves_its_traceback(cluster, tmp_path):
    with pytest.raises(actors.SpawnFailed):
        await cluster.spawn(Diarist, tmp_path / "diary", "a", "raising", name="stillborn")
    session = cluster._session
    [log] = await LogReader(session.endpoint, session.head, "stillborn").read_to_end()
    assert log.lines.count("KeyError: 'no such model'") == 1


async def test_a_log_that_grows_faster_than_it_is_read_still_has_an_end(tmp_path, monkeypatch):
    monkeypatch.setattr(_log_folder, "_BYTES_PER_READ", 8)
    log = LogWriter(tmp_path, "Chatty(a)", "abcdef", 10_000)
    log.write(b"old\n" * 6)
    growth = [b"new\n" * 3] * 20

    class LoneHead(LogKeeper):
        def service(self, cls, service):
            return self

        async def nodes(self):
            log.write(growth.pop())
            return []

    reader = LogReader(LoneHead(tmp_path, Settings()), Address("ws://head:1"), "a")
    lines = [line for passage in await reader.read_to_end() for line in passage.lines]
    assert lines == ["old"] * 6 + ["new"] * 4
    assert reader.more
