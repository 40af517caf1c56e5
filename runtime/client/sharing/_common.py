"""Sharing what the items of a `map` have in common: a `partial`'s arguments, and large objects that recur."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, TypeVar

import trio

import actors
from actors import wire
from actors.basics import dataclass
from runtime.base._errors import SharedValueUnavailable
from runtime.client.sharing._sharer import Sharer

T = TypeVar("T")

_WORTH_SHARING_BYTES = 128 * 1024
_MAX_EXAMINED = 64
"""How many of the objects in an item are looked at, so that a long list of small things costs little."""
_PAUSE_PER_CHECK_SECOND = 10
"""The pause between two checks for changes is this many times as long as a check."""
_SCALARS = frozenset({type(None), bool, int, float})


@dataclass(eq=False, slots=True)
class _Candidate:
    """An object that is in the function, in an unfinished item, or in the latest item."""

    value: object
    always_check: bool
    users: int = 0
    is_measured: bool = False
    next_check: float = 0.0
    segment: wire.Segment | None = None
    sharing: trio.CancelScope | None = None

    def pause_checks(self, start: float) -> None:
        """Call this after reading the whole object, which began at `start`."""
        now = trio.current_time()
        self.next_check = now + _PAUSE_PER_CHECK_SECOND * (now - start)


class CommonValues:
    """Wraps a map's function, so that it sends each large object that recurs as a shared value.

    The program did not ask for this, so it must not be able to tell. A receiver never sends the name on, and
    an object that cannot be shared or fetched, or that the program changes, is sent with each item instead.
    """

    def __init__(
        self,
        sharer: Sharer,
        apply: Callable[[Any], Awaitable[Any]],
        fixed: Iterable[object],
        items: object,
        max_in_flight: int,
    ) -> None:
        """`fixed` has the objects that `apply` sends with every item."""
        self._sharer = sharer
        self._apply = apply
        # With one item at a time, a program can rely on the next item seeing what it did with a result.
        in_step = max_in_flight == 1
        # A generator may refill one buffer for each item that it yields.
        self._always_check_items = in_step or not isinstance(items, list | tuple)
        self._candidates = {id(each): _Candidate(each, in_step, 1) for each in fixed if _may_be_large(each)}
        self._fixed = list(self._candidates.values())
        self._latest: list[_Candidate] = []
        self._in_order = trio.StrictFIFOLock()

    @asynccontextmanager
    async def around(self, block: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        async with actors.open_background() as self._nursery, block as value:
            yield value

    async def apply(self, item: Any) -> Any:
        if type(item) in _SCALARS and not self._fixed and not self._in_order.locked():
            return await self._apply(item)
        used: list[_Candidate] = []
        try:
            # An item that has to wait for a value to be shared must not be overtaken by the next one.
            try:
                self._in_order.acquire_nowait()
            except trio.WouldBlock:
                await self._in_order.acquire()
            try:
                await self._prepare(item, used)
            finally:
                self._in_order.release()
            return await self._send(item, [*self._fixed, *used])
        finally:
            self._release(used)

    async def _prepare(self, item: Any, used: list[_Candidate]) -> None:
        for fixed in self._fixed:
            if not fixed.is_measured:
                await self._share_if_large(fixed)
            else:
                self._stop_naming_if_changed(fixed)
        found = {id(item): item} if _may_be_large(item) else {}
        unexamined = list(found.values())
        for value in unexamined:
            candidate = self._candidates.get(id(value))
            if candidate is None:
                candidate = self._candidates[id(value)] = _Candidate(value, self._always_check_items)
            candidate.users += 1
            used.append(candidate)
            if candidate.users > 1 and not candidate.is_measured:
                await self._share_if_large(candidate)
            else:
                self._stop_naming_if_changed(candidate)
            if candidate.segment is None:
                for member in _members(value):
                    if len(found) < _MAX_EXAMINED and _may_be_large(member) and id(member) not in found:
                        found[id(member)] = member
                        unexamined.append(member)
        for candidate in used:
            candidate.users += 1
        earlier, self._latest = self._latest, used
        self._release(earlier)

    async def _send(self, item: Any, candidates: list[_Candidate]) -> Any:
        while shared := [(each, each.segment) for each in candidates if each.segment is not None]:
            try:
                names = [(each.value, segment) for each, segment in shared]
                with wire.sending_by_name(names, self._sharer.endpoint):
                    return await self._apply(item)
            except SharedValueUnavailable as error:
                failed = [each for each, segment in shared if segment.id.hex() == error.id]
                if not failed:
                    raise
                failed[0].segment = None
        return await self._apply(item)

    def _stop_naming_if_changed(self, candidate: _Candidate) -> None:
        """A check reads the whole object, so it is made only now and then unless `always_check` is set."""
        if candidate.segment is None or type(candidate.value) in (str, bytes):
            return
        start = trio.current_time()
        if candidate.always_check or start >= candidate.next_check:
            snapshot = self._snapshot(candidate.value)
            if snapshot is None or not snapshot.equals(candidate.segment):
                candidate.segment = None
            candidate.pause_checks(start)

    def _snapshot(self, value: object) -> wire.EncodedValue | None:
        # If the value cannot be encoded, sending the item will say so, with the right path.
        with suppress(actors.EncodingError, ValueError):
            return wire.EncodedValue(value, self._sharer.endpoint, may_name=True)
        return None

    async def _share_if_large(self, candidate: _Candidate) -> None:
        candidate.is_measured, start = True, trio.current_time()
        snapshot = self._snapshot(candidate.value)
        if snapshot and snapshot.data_bytes >= _WORTH_SHARING_BYTES and not snapshot.has_names:
            await self._nursery.start(
                self._keep_shared, candidate, self._sharer.publish(snapshot, may_forward=False)
            )
            candidate.pause_checks(start)

    async def _keep_shared(
        self,
        candidate: _Candidate,
        block: AbstractAsyncContextManager[wire.Segment],
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        with trio.CancelScope() as candidate.sharing:
            try:
                async with block as candidate.segment:
                    task_status.started()
                    await trio.sleep_forever()
            except actors.ActorError:
                task_status.started()

    def _release(self, candidates: list[_Candidate]) -> None:
        for candidate in candidates:
            candidate.users -= 1
            if not candidate.users:
                del self._candidates[id(candidate.value)]
                if candidate.sharing is not None:
                    candidate.sharing.cancel()


def _may_be_large(value: object) -> bool:
    if type(value) is str or type(value) is bytes:
        return len(value) >= _WORTH_SHARING_BYTES
    return type(value) not in _SCALARS


def _members(value: Any) -> Iterable[object]:
    if isinstance(value, list | tuple | dict):
        if len(value) > _MAX_EXAMINED:
            return ()
        return value.values() if isinstance(value, dict) else value
    cls: type = type(value)
    shape = wire.shape_of_class(cls)
    return [getattr(value, each.name, None) for each in shape.fields] if shape.kind == "record" else ()
