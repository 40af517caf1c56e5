"""A replica's health checks. It makes them itself, and answers the head only when a result is news."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import trio

import actors
from actors import wire
from runtime.services._serving import CHECK_INTERVAL_SECONDS, Health
from runtime.worker.serving._stalls import StallWatch

_MOSTLY_WAITING_CPU_SHARE = 0.25
_CHECKS_THAT_SHOW_WAITING = 4


class HealthChecks:
    def __init__(
        self, actor: wire.RunningActor, stalls: StallWatch, stall_timeout: float, nursery: trio.Nursery
    ) -> None:
        self._actor = actor
        self._stalls = stalls
        self._stall_timeout = stall_timeout
        self._nursery = nursery
        self._arrivals = wire.ChangeNotifier()
        self._cpu_seconds = 0.0
        self._checks_queued_while_idle = 0

    async def wait_for_news(self, last: Health) -> Health | actors.Stalled:
        mailbox = self._actor.mailbox
        while True:
            await wire.tick(CHECK_INTERVAL_SECONDS)
            if self._own_check() is None and last == Health(arrivals=mailbox.arrivals):
                # Only a request can change anything now.
                mailbox.on_next_arrival = self._arrivals.notify
                await self._arrivals.wait_until(lambda: mailbox.arrivals != last.arrivals)
            if (found := await self.check(last)) != last:
                return found

    async def check(self, last: Health) -> Health | actors.Stalled:
        mailbox, own_check = self._actor.mailbox, self._own_check()
        failure = None if own_check is None else await self._run_own_check(own_check)
        if isinstance(failure, actors.Stalled):
            return failure
        ongoing, cpu_seconds = len(mailbox.unanswered), time.process_time()
        is_idle = cpu_seconds - self._cpu_seconds < _MOSTLY_WAITING_CPU_SHARE * CHECK_INTERVAL_SECONDS
        self._cpu_seconds = cpu_seconds
        self._checks_queued_while_idle = (
            self._checks_queued_while_idle + 1 if is_idle and mailbox.load > 1 else 0
        )
        return Health(
            ongoing,
            mailbox.arrivals,
            mailbox.arrivals != last.arrivals,
            self._stalls.cause,
            mailbox.parked,
            self._checks_queued_while_idle >= _CHECKS_THAT_SHOW_WAITING,
            last.failures + 1 if failure else 0,
            failure,
        )

    def _own_check(self) -> Callable[[], Any] | None:
        mailbox = self._actor.mailbox
        return None if mailbox.refusing else getattr(mailbox.instance, "check_health", None)

    async def _run_own_check(self, check_health: Callable[[], Any]) -> actors.Crashed | actors.Stalled | None:
        """It runs in a task of its own, because one that hangs may also ignore a cancellation."""
        done = trio.Event()
        failure: actors.Crashed | None = None

        async def run() -> None:
            nonlocal failure
            try:
                if await self._actor.call_own(check_health) is False:
                    raise RuntimeError("check_health returned False")
            except Exception as error:
                crash = actors.Crashed.from_error(error)
                failure = replace(crash, message=f"check_health failed: {crash.message}")
            done.set()

        self._nursery.start_soon(run)
        # Time is counted in ticks, so that a pause of the node does not count against the replica.
        seconds = 0.0
        while seconds <= self._stall_timeout:
            with wire.next_tick(CHECK_INTERVAL_SECONDS):
                await done.wait()
                return failure
            seconds += CHECK_INTERVAL_SECONDS
        return actors.Stalled()
