"""Shared ways to wait: in a queue, for a service to answer, for a change, or for the first of several."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar, TypeVarTuple

import outcome
import trio

from actors import ActorDied, ActorError, ActorUnreachable
from actors.basics import dataclass
from actors.wire import ChangeNotifier, open_nursery, tick

if TYPE_CHECKING:
    import asyncio

R = TypeVar("R")
W = TypeVar("W", bound="Waiting[Any]")
Args = TypeVarTuple("Args")
Event: TypeAlias = "trio.Event | asyncio.Event"  # The ingress waits on asyncio's loop.


class Waiting(Protocol[R]):
    """What is in a `WaitQueue`. It is given a place or an error, and is then woken."""

    place: R | None
    error: ActorError | None

    def wake(self) -> None: ...


@dataclass(eq=False, slots=True)
class Waiter(Generic[R]):
    """A call that waits for a place to run, such as a replica or a worker."""

    woken: Event
    place: R | None = None
    error: ActorError | None = None

    def wake(self) -> None:
        self.woken.set()

    async def wait(self) -> R:
        """Wait for a place. If cancelled, the caller must leave the queue, and give back any `place`."""
        await self.woken.wait()
        if type(self.woken) is trio.Event:
            await trio.lowlevel.checkpoint_if_cancelled()
        if self.place is None:
            assert self.error is not None
            raise self.error
        return self.place


class WaitQueue(OrderedDict[W, None]):
    def add(self, waiter: W, *, is_retry: bool) -> None:
        """A retry goes to the front, because it has already waited its turn."""
        self[waiter] = None
        if is_retry:
            self.move_to_end(waiter, last=False)

    def fail(self, make_error: Callable[[], ActorError], spare: int = 0) -> None:
        """Wake every waiter with an error of its own, except for the first `spare` waiters."""
        while len(self) > spare:
            waiter, _ = self.popitem()
            waiter.error = make_error()
            waiter.wake()


async def persistently(call: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
    """Repeat an idempotent call until its service answers. Only the caller's cancel scope limits this."""
    while True:
        try:
            return await call(*args)
        except (ActorDied, ActorUnreachable):
            await tick(0.2)


async def forward_changes(
    changes: ChangeNotifier, read: Callable[[], R | None], send: Callable[[R], Awaitable[object]]
) -> None:
    """Send each new value from `read`, except None. Values that come and go during a send are skipped."""
    passed = None
    while True:
        await changes.wait_until(lambda: read() not in (None, passed))  # noqa: B023
        passed = read()
        assert passed is not None
        await send(passed)


async def first_of(*waits: Callable[[], Awaitable[Any]]) -> Any:
    """Run `waits` together, return or raise what the first to finish does, and cancel the others."""
    outcomes: list[outcome.Outcome[Any]] = []

    async def run(wait: Callable[[], Awaitable[Any]]) -> None:
        try:
            outcomes.append(outcome.Value(await wait()))
        except Exception as error:
            outcomes.append(outcome.Error(error))
        nursery.cancel_scope.cancel()

    async with open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)
    # Waits on one peer fail together, and their callers expect one error, not a group.
    return next((each for each in outcomes if isinstance(each, outcome.Error)), outcomes[0]).unwrap()
