import outcome
import pytest
import trio
import trio.testing

import actors
from tests.actors.probe import Probe


@pytest.fixture
def clock():
    return trio.testing.MockClock(autojump_threshold=0)


@pytest.fixture
async def probe():
    async with actors.open_supervisor() as supervisor:
        yield await supervisor.spawn(Probe)


class Pending:
    """A call that runs in another task."""

    def __init__(self):
        self._scope = trio.CancelScope()
        self._ended = trio.Event()

    @property
    def done(self):
        return self._ended.is_set()

    async def run(self, function, args):
        with self._scope:
            try:
                self._outcome = outcome.Value(await function(*args))
            except Exception as error:
                self._outcome = outcome.Error(error)
        self._ended.set()

    async def result(self):
        await self._ended.wait()
        return self._outcome.unwrap()

    async def cancel(self):
        self._scope.cancel()
        await self._ended.wait()
        assert self._scope.cancelled_caught


@pytest.fixture
def begin(nursery):
    """`await begin(ref.method, *args)` returns once that call has gone as far as it can at once."""

    async def begin(function, *args):
        pending = Pending()
        nursery.start_soon(pending.run, function, args)
        await trio.testing.wait_all_tasks_blocked()
        return pending

    return begin
