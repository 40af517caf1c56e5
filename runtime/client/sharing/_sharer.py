"""Sharing values from a client or a worker."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import trio

from actors import wire
from runtime.base._settings import Settings
from runtime.client.sharing._holder import Holder, Sharing
from runtime.services._base import open_unlimited_supervisor, start_service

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
        self._holder = Holder(endpoint, settings, node)
        self._start_in_background = start_in_background
        self._is_started = False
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

    def _started_holder(self) -> Holder:
        if not self._is_started:
            self._is_started = True
            self._start_in_background(self._serve)
        return self._holder

    async def _serve(self) -> None:
        async with open_unlimited_supervisor() as supervisor:
            await start_service(supervisor, self.endpoint, Sharing, self._holder)
            await trio.sleep_forever()
