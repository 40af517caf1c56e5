"""Searching whole logs where they are, so that only what is found crosses the network."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import trio

from runtime.base.logs._files import Log, open_log
from runtime.services._observing import Excerpt

_BLOCK_BYTES = 256 * 1024
_MAX_LINE = 2000
_MOST_FAILURES = 3
_FAILURE_MARKS = b"Traceback (most recent call last)", b"\n--- incarnation "


async def search_logs(logs: list[tuple[float, Path]], terms: list[str], most: int) -> list[Excerpt]:
    """Count the lines that have all the terms, in any case, and keep the last `most` of all the logs."""
    terms = [each.lower() for each in terms]
    excerpts = []
    for modified, path in reversed(logs):
        with contextlib.suppress(OSError), open_log(path) as log:
            kept: list[str] = []
            matches = 0
            for _, block in _blocks_from_end(log):
                await trio.lowlevel.checkpoint()
                found = _lines_with(block.decode(errors="backslashreplace"), terms)
                matches += len(found)
                latest = found[max(0, len(found) - most) :]
                kept[:0] = (_shorten(each, terms[0]) for each in latest)
                most -= len(latest)
            excerpts.append(Excerpt(log.header.label, log.header.id, modified, kept, matches))
    return excerpts


async def find_failures(logs: list[tuple[float, Path]], lines: int) -> list[Excerpt]:
    excerpts: list[Excerpt] = []
    for modified, path in reversed(logs):
        with contextlib.suppress(OSError), open_log(path) as log:
            if (offset := await _find_last_failure(log)) is not None:
                start = max(log.start, offset - _BLOCK_BYTES)
                *before, begun = _split(log.read(start, offset - start))
                first, *after = _split(log.read(offset, _BLOCK_BYTES).removesuffix(b"\n"))
                before = before[-(lines // 2) :]
                around = [_shorten(each, "") for each in (*before, begun + first, *after[: lines // 2])]
                excerpts.append(Excerpt(log.header.label, log.header.id, modified, around, 1, len(before)))
        if len(excerpts) == _MOST_FAILURES:
            break
    return excerpts


async def _find_last_failure(log: Log) -> int | None:
    for start, block in _blocks_from_end(log):
        await trio.lowlevel.checkpoint()
        text = b"\n" + block
        if (found := max(text.rfind(each) for each in _FAILURE_MARKS)) >= 0:
            return start + found - (text[found] != ord("\n"))
    return None


def _blocks_from_end(log: Log) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines, with their offsets. Only a line longer than a block is cut."""
    end = log.end
    while end > log.start:
        start = max(log.start, end - _BLOCK_BYTES)
        block = log.read(start, end - start)
        skipped = block.find(b"\n", 0, -1) + 1 if start > log.start else 0
        end = start + skipped
        yield end, block[skipped:]


def _lines_with(text: str, terms: list[str]) -> list[str]:
    lower = text.lower()
    if not all(each in lower for each in terms):
        return []
    pairs = list(zip(text.split("\n"), lower.split("\n"), strict=True))
    for term in terms:
        pairs = [pair for pair in pairs if term in pair[1]]
    return [line for line, _ in pairs]


def _split(data: bytes) -> list[str]:
    return data.decode(errors="backslashreplace").split("\n")


def _shorten(line: str, term: str) -> str:
    """Keep the part of a very long line that has the term."""
    if len(line) <= _MAX_LINE:
        return line
    start = max(0, line.lower().find(term) - _MAX_LINE // 2)
    return "…" * (start > 0) + line[start : start + _MAX_LINE] + "…" * (start + _MAX_LINE < len(line))
