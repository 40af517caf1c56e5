"""The pytest plug-in, which pytest finds by itself. It serves Trio, asyncio and synchronous tests."""

from collections.abc import Iterator

import pytest

from actors import Supervisor, open_supervisor
from actors.testing import MemoryNetwork, check_process_leaks, open_network

# pytest finds hooks and fixtures among this module's attributes.
from actors.testing._plugin import (  # noqa: F401
    _trio_network,
    _trio_supervisor,
    open_for_test,
    pytest_addoption,
    pytest_configure,
    pytest_runtest_call,
    pytest_runtest_protocol,
    pytest_runtest_setup,
    pytest_runtest_teardown,
)


@pytest.fixture
def supervisor(request: pytest.FixtureRequest) -> Iterator[Supervisor]:
    """A supervisor with the default strategy and budget, whose children stop after the test."""
    yield from open_for_test(request, "_trio_supervisor", open_supervisor)


@pytest.fixture
def network(request: pytest.FixtureRequest) -> Iterator[MemoryNetwork]:
    """An in-memory network. On Trio, ask for `autojump_clock` too, and no timeout takes real time."""
    yield from open_for_test(request, "_trio_network", open_network)


@pytest.fixture
def no_leaks() -> Iterator[None]:
    """Fails the test if it leaves a process, a descriptor or a thread behind."""
    with check_process_leaks():
        yield
