"""Sharing what the items of a `map` have in common: a `partial`'s arguments, and large objects that recur."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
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
    round: int = 0
    """The round in which it was last checked. A round ends whenever the program may have changed it."""
    segment: wire.Segment | None = None
    sharing: trio.CancelScope | None = None


class Names:
    """The objects that may be sent by name in one item."""

    def __init__(
        self, owner: "CommonValues", endpoint: wire.Endpoint, fixed: list[_Candidate], used: list[_Candidate]
    ) -> None:
        self._owner = owner
        self._endpoint = endpoint
        self._fixed = fixed
        self._used = used
        self._named: list[tuple[_Candidate, wire.Segment]] = []

    def take_current(self) -> bool:
        """Choose the objects that are still shared, for the next attempt. Return whether there are any."""
        self._named = [(each, each.segment) for each in self._fixed + self._used if each.segment is not None]
        return bool(self._named)

    def sending(self) -> AbstractContextManager[None]:
        return wire.sending_by_name([(each.value, segment) for each, segment in self._named], self._endpoint)

    def stop_using(self, id: str) -> bool:
        """Send copies of a value that a receiver could not fetch. Return False if it is none of these."""
        for each, segment in self._named:
            if segment.id.hex() == id:
                each.segment = None
                return True
        return False

    def release(self) -> None:
        self._owner.release(self._used)


class CommonValues:
    """Lets a map send each large object that recurs as a shared value.

    The program did not ask for this, so it must not be able to tell. A receiver never sends the name on, and
    an object that cannot be shared or fetched, or that the program changes, is sent with each item instead.
    """

    def __init__(self, sharer: Sharer, fixed: Iterable[object], items: object) -> None:
        """`fixed` has the objects that are sent with every item."""
        self._sharer = sharer
        # A generator may refill one buffer for each item that it yields.
        self._always_check_items = not isinstance(items, list | tuple)
        self._candidates = {id(each): _Candidate(each, False, 1) for each in fixed if _may_be_large(each)}
        self._fixed = list(self._candidates.values())
        self._latest: list[_Candidate] = []
        self._in_order = trio.StrictFIFOLock()
        self._round = 0
        self.next_check = 0.0
        """Until this time, another check of the shared values would take too much of the map's time."""

    @asynccontextmanager
    async def around(self, block: AbstractAsyncContextManager[T]) -> AsyncIterator[T]:
        async with actors.open_background() as self._nursery, block as value:
            yield value

    def expect_changes(self) -> None:
        """Check each shared value before it is next used."""
        self._round += 1

    def may_concern(self, item: Any) -> bool:
        return bool(self._fixed) or _may_be_large(item)

    async def prepare(self, item: Any) -> Names:
        """Share what is worth it. Call this for one item at a time, and `release` the result at its end."""
        used: list[_Candidate] = []
        try:
            await self._prepare(item, used)
        except BaseException:
            self.release(used)
            raise
        return Names(self, self._sharer.endpoint, self._fixed, used)

    def sending_fixed(self) -> AbstractContextManager[None]:
        """In this block, the function's own pickles are sent by name if they are shared."""
        names = [(each.value, each.segment) for each in self._fixed if each.segment is not None]
        return wire.sending_by_name(names, self._sharer.endpoint) if names else nullcontext()

    async def apply(self, function: Callable[[Any], Awaitable[Any]], item: Any) -> Any:
        if not self.may_concern(item) and not self._in_order.locked():
            return await function(item)
        # An item that has to wait for a value to be shared must not be overtaken by the next one.
        try:
            self._in_order.acquire_nowait()
        except trio.WouldBlock:
            await self._in_order.acquire()
        try:
            names = await self.prepare(item)
        finally:
            self._in_order.release()
        try:
            while names.take_current():
                try:
                    with names.sending():
                        return await function(item)
                except SharedValueUnavailable as error:
                    if not names.stop_using(error.id):
                        raise
            return await function(item)
        finally:
            names.release()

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
        self.release(earlier)

    def _stop_naming_if_changed(self, candidate: _Candidate) -> None:
        """A check reads the whole object, so within a round it is made only now and then."""
        if candidate.segment is None or type(candidate.value) in (str, bytes):
            return
        start = trio.current_time()
        if candidate.always_check or candidate.round != self._round or start >= candidate.next_check:
            snapshot = self._snapshot(candidate.value)
            if snapshot is None or not snapshot.equals(candidate.segment):
                candidate.segment = None
            self._note_check(candidate, start, self._round)

    def _note_check(self, candidate: _Candidate, start: float, round: int) -> None:
        """Call this after reading the whole object, which began at `start`."""
        now = trio.current_time()
        candidate.next_check, candidate.round = now + _PAUSE_PER_CHECK_SECOND * (now - start), round
        self.next_check = max(self.next_check, candidate.next_check)

    def _snapshot(self, value: object) -> wire.EncodedValue | None:
        # If the value cannot be encoded, sending the item will say so, with the right path.
        with suppress(actors.EncodingError, ValueError):
            return wire.EncodedValue(value, self._sharer.endpoint, may_name=True)
        return None

    async def _share_if_large(self, candidate: _Candidate) -> None:
        candidate.is_measured, start, round = True, trio.current_time(), self._round
        snapshot = self._snapshot(candidate.value)
        if snapshot and snapshot.data_bytes >= _WORTH_SHARING_BYTES and not snapshot.has_names:
            await self._nursery.start(
                self._keep_shared, candidate, self._sharer.publish(snapshot, may_forward=False)
            )
            self._note_check(candidate, start, round)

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

    def release(self, candidates: list[_Candidate]) -> None:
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
