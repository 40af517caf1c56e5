"""Rotation, pruning and reading, on real files and the mock clock."""

import os
from contextlib import asynccontextmanager

import pytest
import trio

import actors
from runtime import Settings
from runtime.base.logs import _files
from runtime.base.logs._files import LogWriter, open_log
from runtime.daemon import _log_keeper as _keeper
from runtime.daemon._log_keeper import SWEEP_SECONDS, LogKeeper


@asynccontextmanager
async def open_keeper(folder, **settings):
    async with actors.open_supervisor() as supervisor:
        yield await supervisor.spawn(LogKeeper, folder, Settings(**settings))


async def test_a_reader_that_keeps_up_misses_nothing_through_rotations(tmp_path):
    log, lines, read = LogWriter(tmp_path, "A(a)", "abcdef", 300), [b"line %d\n" % n for n in range(200)], b""
    async with open_keeper(tmp_path) as keeper:
        for start in range(0, 200, 10):
            for line in lines[start : start + 10]:
                log.write(line)
            [chunk] = await keeper.read("a", {log.path.name: len(read)}, None, 10)
            read += chunk.data
        [late] = await keeper.read("a", {log.path.name: 0}, None, 10)
    assert read == b"".join(lines)
    assert late.offset > 0 and late.data == read[late.offset :]
    assert [each.stat().st_size <= 300 for each in tmp_path.iterdir()] == [True, True]


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_the_last_lines_span_blocks_and_parts(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(_files, "_BLOCK", 7)
    writer, text = LogWriter(tmp_path, "A(a)", "abcdef", 100), b"one\n\nthree and more\nfour\nfive" + ending
    for byte in text:
        writer.write(bytes([byte]))
    assert len(list(tmp_path.iterdir())) == 2
    with open_log(writer.path) as log:
        for count in range(7):
            wanted = text.splitlines(keepends=True)[-count:] if count else []
            assert log.read(log.offset_of_last(count), 100) == b"".join(wanted)


async def test_what_a_query_matches(tmp_path):
    for label, id in (
        ("Counter(../é(1))", "aaaa1111"),
        ("embed(bbbb22)", "bbbb2222"),
        ("embed(cccc33)", "cccc3333"),
    ):
        LogWriter(tmp_path, label, id, 1000).write(b"x\n")
    (tmp_path / "head.log").write_text("up\n")
    async with open_keeper(tmp_path) as keeper:
        for queries, ids in (
            (["../é(1)", "Counter", "Counter(../é(1))", "aaaa"], ["aaaa1111"]),
            (["embed"], ["bbbb2222", "cccc3333"]),
            (["head"], [""]),
            (["", "a", "emb", "*", "../head", "head.log"], []),
        ):
            for query in queries:
                assert sorted(chunk.id for chunk in await keeper.read(query, {}, None, 10)) == ids, query


async def test_a_daemons_log_is_rotated_under_it(tmp_path, autojump_clock):
    with (tmp_path / "head.log").open("ab", buffering=0) as held:
        async with open_keeper(tmp_path, max_log_file_size=500) as keeper:
            for letter in b"a", b"b":
                held.write(letter * 600)
                await trio.sleep(SWEEP_SECONDS + 1)
            held.write(b"c")
            [chunk] = await keeper.read("head", {}, None, 10)
    assert (chunk.offset, chunk.data) == (600, b"b" * 600 + b"c")
    assert (tmp_path / "head.log").stat().st_size < 100


@pytest.mark.parametrize(("size", "count"), [(4000, 100), (10**6, 4)])
async def test_the_oldest_logs_are_pruned(tmp_path, autojump_clock, monkeypatch, size, count):
    monkeypatch.setattr(_keeper, "MAX_FILES", count)
    for age, name in enumerate(["c.log", "b.log", "b.log.1", "a.log", "notes.txt", "node.log"]):
        (tmp_path / name).write_bytes(b"x" * 1000)
        os.utime(tmp_path / name, (100 - age, 100 - age))
    async with open_keeper(tmp_path, max_log_folder_size=size):
        await trio.sleep(SWEEP_SECONDS + 1)
    assert sorted(os.listdir(tmp_path)) == ["b.log", "c.log", "node.log", "notes.txt"]


async def test_a_folder_that_is_gone_stops_nothing(tmp_path, autojump_clock):
    LogWriter(tmp_path / "gone", "A(a)", "abcdef", 100).write(b"lost\n")
    async with open_keeper(tmp_path / "gone") as keeper:
        await trio.sleep(SWEEP_SECONDS + 1)
        assert await keeper.read("a", {}, None, 10) == []
        assert (await actors.info(keeper)).incarnation == 1
