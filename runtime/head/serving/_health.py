"""Following one replica's health, as its node reports it."""

from collections.abc import Callable

import trio

import actors
from actors.wire import tick
from runtime.base._waiting import persistently
from runtime.services._serving import CHECK_INTERVAL_SECONDS, Health, ReplicaWatchService

_MAX_FAILED_CHECKS = 3


class HealthWatch:
    def __init__(self) -> None:
        self.latest = Health()

    async def wait_unhealthy(
        self, node: ReplicaWatchService, worker: str, on_pass: Callable[[], bool]
    ) -> actors.Stalled | actors.Crashed:
        """Follow the replica until it stalls or keeps failing, and return which of those happened.

        Once `on_pass` has returned true, it is called only for a check that finds something new.
        """
        only_news = False
        while isinstance(found := await persistently(node.check, worker, self.latest, only_news), Health):
            self.latest = found
            if found.is_blocked:
                continue
            if found.stall is not None:
                return found.stall
            if found.failure is None:
                only_news = on_pass()
            elif found.failures >= _MAX_FAILED_CHECKS:
                return found.failure
            if not only_news:
                await tick(CHECK_INTERVAL_SECONDS)
        return found or await trio.sleep_forever()  # The directory reports a death.
