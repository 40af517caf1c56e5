"""Searching logs. Plain Python on the lines that were written is the oracle."""

import random

import pytest

from runtime.base.logs._files import LogWriter
from runtime.daemon import _log_search
from runtime.daemon._log_search import find_failures, search_logs


def write(folder, lines):
    """The log is long enough to be rotated once."""
    log = LogWriter(folder, "A(a)", "id", len("".join(lines).encode()) * 3 // 4 + 300)
    for line in lines:
        log.write_line(line)
    return [(0.0, log.path)]


@pytest.mark.parametrize("terms", [["ÉTÉ"], ["hay", "needle"], ["nothing"]])
async def test_a_search_finds_every_match_across_blocks(tmp_path, monkeypatch, terms):
    monkeypatch.setattr(_log_search, "_BLOCK_BYTES", 100)
    choose = random.Random(0).choices
    lines = [f"{n} {' '.join(choose(['hay', 'Needle', 'été', 'x' * 20], k=3))}" for n in range(200)]
    expected = [line for line in lines if all(each.lower() in line.lower() for each in terms)]
    logs = write(tmp_path, lines)
    for most in 10, 1000:
        [found] = await search_logs(logs, terms, most)
        assert (found.lines, found.matches) == (expected[-most:], len(expected))


@pytest.mark.parametrize(
    "mark", ["  + Exception Group Traceback (most recent call last):", "--- incarnation 1 died"]
)
@pytest.mark.parametrize("place", [0, 100, 199])
async def test_the_last_failure_is_found_however_far_back(tmp_path, monkeypatch, mark, place):
    monkeypatch.setattr(_log_search, "_BLOCK_BYTES", 200)
    lines = [f"an ordinary line, {n}" for n in range(200)]
    lines[place // 2] = lines[place] = mark
    [found] = await find_failures(write(tmp_path, lines), 6)
    assert (found.lines, found.lines[found.mark]) == (lines[max(0, place - 3) : place + 4], mark)
