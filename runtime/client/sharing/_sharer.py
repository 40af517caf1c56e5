"""Sharing values from a client or a worker."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any

import trio

from actors import wire
from runtime.base._settings import Settings

if TYPE_CHECKING:
    from runtime.client.sharing._holder import Holder

_SMALLEST_SHARED_BYTES = 1024
"""A smaller value is hardly longer than its name, so it is always sent whole."""


class Sharer:
    """Starts this process's `Holder` on first use, because most processes never see a shared value."""

    def __init__(
        self,
        endpoint: wire.Endpoint,
        settings: Settings,
        node: wire.Address | None,
        start_in_background: Callable[[Callable[[], Awaitable[None]]], None],
    ) -> None:
        self.endpoint = endpoint
        self._settings = settings
        self._node = node
        self._start_in_background = start_in_background
        self._holder: Holder | None = None
        endpoint.fetch_shared = self._fetch

    @asynccontextmanager
    async def share(self, value: Any) -> AsyncIterator[Any]:
        await trio.lowlevel.checkpoint()
        snapshot = wire.EncodedValue(value, self.endpoint)
        if snapshot.data_bytes < _SMALLEST_SHARED_BYTES:
            yield snapshot.decode_copy()
            return
        block = self.publish(snapshot, may_forward=True)
        del value, snapshot  # The caller may want to free the original.
        async with block as segment:
            yield wire.decode_segment(segment, self.endpoint)

    def publish(
        self, snapshot: wire.EncodedValue, *, may_forward: bool
    ) -> AbstractAsyncContextManager[wire.Segment]:
        return self._started_holder().share(snapshot, may_forward=may_forward)

    async def _fetch(self, tickets: list[bytes]) -> None:
        await self._started_holder().fetch(tickets)

    def _started_holder(self) -> "Holder":
        if self._holder is None:
            from runtime.client.sharing._holder import Holder

            self._holder = Holder(self.endpoint, self._settings, self._node)
            self._start_in_background(self._holder.serve)
        return self._holder
