"""The examples in the manual's pages about actors run as they are written."""

import ast
from contextlib import asynccontextmanager

import pytest
import trio

import actors
import actors.testing
from tests.manual import examples


async def test_examples(supervisor, network, clock):
    names = {"__name__": __name__, "actors": actors, "pytest": pytest, "trio": trio}
    names["asynccontextmanager"] = asynccontextmanager
    for page in "actors.md", "testing.md":
        for example in examples(page):
            if waiting := eval(compile(example, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
                await waiting
    await names["test_restart"](supervisor, clock)
    await names["test_partition"](network, clock)
    ticker = await supervisor.spawn(names["Ticker"])
    await trio.sleep(2.5)
    assert await ticker.read() == 2
