"""The hooks of the pytest plug-in, and the parts of its fixtures that depend on the test's event loop."""

import inspect
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

import pytest

from actors import Supervisor, open_supervisor
from actors._base.failures import failure_listeners
from actors._calls.any_loop import load_bridge
from actors.testing import MemoryNetwork, open_network
from actors.wire import open_sync

_SWITCH = "actors_fail_on_crash"
_FAILURES = pytest.StashKey[dict[str, str]]()
_REPORTED = pytest.StashKey[set[str]]()

trio_fixture: Callable[[Any], Any]
try:
    from pytest_trio import trio_fixture  # type: ignore[import-untyped, no-redef]
except ImportError:
    # Projects that do not test with Trio still load this plug-in.
    trio_fixture = pytest.fixture


@trio_fixture
async def _trio_supervisor() -> AsyncIterator[Supervisor]:
    async with open_supervisor() as opened:
        yield opened


@trio_fixture
async def _trio_network() -> AsyncIterator[MemoryNetwork]:
    async with open_network() as opened:
        yield opened


def open_for_test(
    request: pytest.FixtureRequest, on_trio: str, make: Callable[[], AbstractAsyncContextManager[Any]]
) -> Iterator[Any]:
    """Yield the Trio fixture `on_trio` to a Trio test. For any other, open `make` on the background thread.

    That needs nothing from pytest-asyncio, and so works in each of its modes and with any scope of its loop.
    """
    if request.node.get_closest_marker("trio") is not None:
        yield request.getfixturevalue(on_trio)
        return
    with open_sync(make) as view:
        is_async = inspect.iscoroutinefunction(inspect.unwrap(request.function))
        yield load_bridge().asyncio_caller(None).present(view._proxy_subject) if is_async else view


def pytest_addoption(parser: pytest.Parser) -> None:
    text = "fail a test in which an actor crashes, or an error has no caller to go to"
    parser.addini(_SWITCH, text, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_SWITCH}(enabled=True): override the option of this name")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, Any]:
    # One listener spans all the phases, because an actor on the background thread can crash between two.
    marker = item.get_closest_marker(_SWITCH)
    if not (item.config.getini(_SWITCH) if marker is None else _is_enabled(*marker.args, **marker.kwargs)):
        return (yield)
    failures = item.stash.setdefault(_FAILURES, {})
    failure_listeners.append(listener := failures.setdefault)  # type: ignore[arg-type]
    try:
        return (yield)
    finally:
        failure_listeners.remove(listener)  # type: ignore[arg-type]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    try:
        result = yield
    finally:
        # A phase that fails by itself has used up its crashes, or the teardown would report them again.
        heard, reported = item.stash.get(_FAILURES, {}).copy(), item.stash.setdefault(_REPORTED, set())
        failures = {each: heard[each] for each in heard if each not in reported}
        reported.update(failures)
    if failures:
        advice = f"If the test expects this, mark it @pytest.mark.{_SWITCH}(False)."
        pytest.fail("\n".join([*(f"{each}\n{failures[each]}" for each in failures), advice]), pytrace=False)
    return result


# Actors also run while fixtures start and end: a queued tell runs when its supervisor stops.
pytest_runtest_setup = pytest_runtest_teardown = pytest_runtest_call


def _is_enabled(enabled: bool = True) -> bool:
    return enabled
