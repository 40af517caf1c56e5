"""Every test here runs against actors in this process, on both loops, across the in-memory network, and in
workers.

A test that asks for `clock` runs on the autojump clock wherever it can. One that uses threads must not.
"""

import itertools
from contextlib import nullcontext

import pytest
import trio

import actors
from actors.testing import check_leaks, open_network
from tests.actors.calls.cast import Subject
from tests.actors.calls.on_asyncio import on_asyncio

_BUDGET = 100
_PATIENCE_SECONDS = 60


@pytest.fixture(params=["local", "asyncio", "memory", "process"])
def backend(request):
    return request.param


@pytest.fixture
def clock(backend, clock):
    return None if backend == "process" else clock


@pytest.fixture
def cluster_if_needed(backend, request):
    return request.getfixturevalue("cluster") if backend == "process" else None


@pytest.fixture
async def spawn(backend, cluster_if_needed, probe):
    """`await spawn(cls, **options)` starts `cls(probe)`, with `args` after it."""
    numbers = itertools.count()

    async def spawn(cls=Subject, *args, **options):
        if backend == "asyncio":
            cls = on_asyncio(cls)
        if backend == "memory":
            host = await place.add_host(f"host-{next(numbers)}", max_restarts=_BUDGET)
            return await host.spawn(cls, probe, *args, **options)
        return await place.spawn(cls, probe, *args, **options)

    if backend == "memory":
        opening = open_network()
    else:
        opening = (cluster_if_needed or actors).open_supervisor(max_restarts=_BUDGET)
    # A cluster's links to its nodes outlast this block, so its own fixture checks for leaks.
    checking = nullcontext() if backend == "process" else check_leaks()
    with trio.fail_after(_PATIENCE_SECONDS):
        async with checking, opening as place:
            yield spawn
