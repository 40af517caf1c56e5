"""Sending the calls that were submitted to one actor in the order in which they were submitted.

A call that cannot be sent at once waits in its own Trio task: for the actor's location, for room in its
mailbox, or for its restart. Trio resumes tasks in any order, so each waiting call holds a numbered place.
"""

import heapq
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import trio

from actors._base.changes import ChangeNotifier
from actors._base.errors import ActorError
from actors._calls.calling import CallAttempts, CallTarget
from actors._calls.descriptions import Description
from actors._calls.interface import split_partial
from actors._calls.outgoing import CallChannel
from actors._calls.refs import BoundMessage
from actors._calls.scope import CallScope
from actors._local.routes import Route

_numbers = itertools.count()


@dataclass(order=True, slots=True)
class _Place:
    number: int
    is_left: bool = field(default=False, compare=False)
    changes: ChangeNotifier = field(default_factory=ChangeNotifier, compare=False)


class _Line:
    """The calls to one actor that are waiting to be sent."""

    def __init__(self) -> None:
        self.places: list[_Place] = []
        """A heap, whose first place has not been left."""

    @contextmanager
    def join(self, number: int) -> Iterator[_Place]:
        heapq.heappush(self.places, place := _Place(number))
        try:
            yield place
        finally:
            place.is_left = True
            while self.places and self.places[0].is_left:
                heapq.heappop(self.places)
            if self.places:
                self.places[0].changes.notify()


_lines: WeakValueDictionary[tuple[int, str], _Line] = WeakValueDictionary()


class _OrderedTarget(CallTarget):
    """The target of one submitted call. The call keeps its number when it is retried."""

    def __init__(self, route: Route) -> None:
        super().__init__(route.scope, route.id, route.label)
        self._route = route
        self._line = _lines.setdefault((id(route.scope), route.id), _Line())
        self._number = next(_numbers)

    def ready(self) -> CallChannel | None:
        return None if self._line.places else self._with_room(self._route.ready())

    async def choose(self, attempts: CallAttempts) -> CallChannel:
        places = self._line.places
        with self._line.join(self._number) as place:
            while True:
                # Let the other calls that the same death failed take their places first.
                await trio.lowlevel.checkpoint()
                # Each call looks for the actor itself, so that their waits for a lost one do not add up.
                channel = await self._route.choose(attempts)
                await place.changes.wait_until(lambda: places[0] is place or not channel.usable)  # noqa: B023
                await channel.wait_for_room()
                if places[0] is place:
                    if channel.usable:
                        return channel
                    for each in places:
                        each.changes.notify()

    def failed(self, channel: CallChannel, error: ActorError) -> bool:
        return self._route.failed(channel, error)

    def describe(self, class_name: str, scope: CallScope) -> Description:
        return self._route.describe(class_name, scope)

    @staticmethod
    def _with_room(channel: CallChannel | None) -> CallChannel | None:
        return None if channel is None or channel.full else channel


def in_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """If `function` is an actor's method, return one to call once, which overtakes no earlier one."""
    method, args, kwargs = split_partial(function, ())
    if isinstance(method, BoundMessage) and isinstance(method.target, Route):
        return partial(BoundMessage(_OrderedTarget(method.target), method.message), *args, **kwargs)
    return function


async def after_submitted(target: CallTarget | None, function: Callable[[], Awaitable[Any]]) -> Any:
    """Await `function` once the calls that were submitted to `target` have been sent."""
    line = None if target is None else _lines.get((id(target.scope), target.id))
    if line is not None and line.places:
        with line.join(next(_numbers)) as place:
            await place.changes.wait_until(lambda: line.places[0] is place)
    return await function()
