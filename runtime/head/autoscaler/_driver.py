"""The calls to a provider. Each has its own task and a deadline, so that none holds up the autoscaler."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from runtime.base._text import one_line
from runtime.head.autoscaler._fleet import Fleet
from runtime.head.storage._events import record_event
from runtime.head.storage._store import Store
from runtime.model._providers import NodeType, Provider

logger = logging.getLogger("runtime")

_CALL_SECONDS = 120.0
_LISTING_INTERVAL_SECONDS = 2.0
_RETRY_SECONDS = 1.0
_LAUNCH_ATTEMPTS = 2
_CALLS_AT_ONCE = 32


class Driver:
    """A provider knows no epochs, so the store is asked before each change whether this head still leads."""

    def __init__(self, provider: Provider, fleet: Fleet, store: Store, nursery: trio.Nursery) -> None:
        self._provider = provider
        self._store = store
        self._fleet = fleet
        self._nursery = nursery
        self._limiter = trio.CapacityLimiter(_CALLS_AT_ONCE)
        self._launching: dict[str, trio.CancelScope] = {}
        self._terminating: set[str] = set()
        nursery.start_soon(self._keep_listing)

    def launch(self, node_type: NodeType, now: float) -> None:
        key = self._fleet.add(node_type.name, now)
        record_event("scaling", key, f"launching instance {key}")
        self._launching[key] = trio.CancelScope()
        self._nursery.start_soon(self._launch, node_type, key)

    def cancel_launches(self) -> None:
        for scope in self._launching.values():
            scope.cancel()

    def terminate_leaving(self) -> None:
        for key, member in self._fleet.members.items():
            if member.phase != "leaving" or key in self._terminating:
                continue
            if key in self._launching:
                # The launch must end first, or it could bring the terminated instance back.
                self._launching[key].cancel()
            else:
                self._terminating.add(key)
                self._nursery.start_soon(self._terminate, key)

    async def _launch(self, node_type: NodeType, key: str) -> None:
        with self._launching[key]:
            await self._store.check_epoch()
            # A retry uses the same key, because the launch may have worked and only its reply been lost.
            for _ in range(_LAUNCH_ATTEMPTS):
                async with self._limiter:
                    failure = await _attempt(self._provider, partial(self._provider.launch, node_type, key))
                if failure is None or self._fleet.members[key].phase != "booting":
                    break
            else:
                self._fleet.fail(key, f"the launch failed: {failure}", trio.current_time())
        del self._launching[key]

    async def _terminate(self, key: str) -> None:
        await self._store.check_epoch()
        record_event("scaling", key, f"terminating instance {key}")
        await _terminate(self._provider, key, self._limiter)
        self._fleet.note_terminated(key)
        self._terminating.remove(key)

    async def _keep_listing(self) -> None:
        async def list_once() -> None:
            self._fleet.note_asking()
            self._fleet.note_listing(await self._provider.instances(), trio.current_time())

        last_failure = None
        while True:
            if (failure := await _attempt(self._provider, list_once)) is not None:
                problem = f"cannot list instances: {failure}"
                self._fleet.note_listing_failed(problem, trio.current_time())
                if failure != last_failure:
                    record_event("scaling", "the provider", problem, level="warning")
            last_failure = failure
            await trio.sleep(_LISTING_INTERVAL_SECONDS)


async def terminate_all(provider: Provider) -> None:
    """Terminate instances until the provider lists none. The caller must set the deadline."""
    limiter = trio.CapacityLimiter(_CALLS_AT_ONCE)
    keys: list[str] = []

    async def list_keys() -> None:
        keys[:] = [each.key for each in await provider.instances()]

    while (failure := await _attempt(provider, list_keys)) is not None or keys:
        if failure is not None:
            logger.warning("cannot list instances: %s", failure)
        async with trio.open_nursery() as nursery:
            while keys:
                nursery.start_soon(_terminate, provider, keys.pop(), limiter)
        await trio.sleep(_RETRY_SECONDS if failure else 0.1)


async def _terminate(provider: Provider, key: str, limiter: trio.CapacityLimiter) -> None:
    delay = _RETRY_SECONDS
    while True:
        async with limiter:
            failure = await _attempt(provider, partial(provider.terminate, key))
        if failure is None:
            return
        logger.warning("cannot terminate instance %s: %s", key, failure)
        await trio.sleep(delay)
        delay = min(2 * delay, _CALL_SECONDS)


async def _attempt(provider: Provider, call: Callable[[], Awaitable[None]]) -> str | None:
    """Return why the call failed, or None. A provider is third-party code, so its errors are caught."""
    with trio.move_on_after(_CALL_SECONDS):
        try:
            await call()
        except Exception as error:
            return _describe(provider, error)
        return None
    return f"no answer in {_CALL_SECONDS:g} s"


def _describe(provider: Provider, error: Exception) -> str:
    """Describe the error without the token, which a cloud's client may quote from the failed request."""
    text = f"{type(error).__name__}: {error}"
    if (invitation := getattr(provider, "invitation", None)) is not None:
        text = text.replace(invitation.token, "***")
    return one_line(text)[:500]
