"""Fixtures that pytest finds by itself once trio-actors and pytest-trio are installed."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pytest

from actors import Supervisor, open_supervisor
from actors.testing import MemoryNetwork, check_process_leaks, open_network

trio_fixture: Callable[[Any], Any]
try:
    from pytest_trio import trio_fixture  # type: ignore[import-untyped, no-redef]
except ImportError:
    # Projects that do not test with Trio still load this plugin.
    trio_fixture = pytest.fixture


@trio_fixture
async def supervisor() -> AsyncIterator[Supervisor]:
    """A supervisor with the default strategy and budget, whose children stop after the test."""
    async with open_supervisor() as opened:
        yield opened


@trio_fixture
async def network() -> AsyncIterator[MemoryNetwork]:
    """An in-memory network. Ask for `autojump_clock` too, and no timeout takes real time."""
    async with open_network() as opened:
        yield opened


@pytest.fixture
def no_leaks() -> Iterator[None]:
    """Fails the test if it leaves a process, a descriptor or a thread behind."""
    with check_process_leaks():
        yield
