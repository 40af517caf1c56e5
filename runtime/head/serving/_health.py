"""The health checks of one replica."""

from collections.abc import Callable

import trio

import actors
from actors.wire import tick
from runtime.base._failure_count import FailureCount
from runtime.services._serving import Health, ReplicaService

CHECK_INTERVAL_SECONDS = 0.5
_MAX_FAILED_CHECKS = 3
_MOSTLY_WAITING_CPU_SHARE = 0.25
_CHECKS_THAT_SHOW_WAITING = 4


class HealthWatch:
    def __init__(self) -> None:
        self.latest = Health(0, 0, 0.0)
        self.served_lately = False
        self._checks_queued_while_idle = 0
        self._seconds_unanswered = 0.0

    @property
    def queues_while_idle(self) -> bool:
        """Whether requests queue at the replica although it uses little CPU."""
        return self._checks_queued_while_idle >= _CHECKS_THAT_SHOW_WAITING

    async def wait_unhealthy(
        self, replica: ReplicaService, stall_timeout: float, on_pass: Callable[[], None]
    ) -> actors.Stalled | actors.Crashed:
        """Check the replica until it stalls or keeps failing, and return which of those happened."""
        async with actors.open_background() as nursery:
            nursery.start_soon(self._count_silence, stall_timeout, nursery.cancel_scope)
            return await self._keep_checking(replica, on_pass)
        return actors.Stalled()

    async def _count_silence(self, stall_timeout: float, scope: trio.CancelScope) -> None:
        # Time is counted in ticks, so that a pause of the head does not count against the replica.
        while self._seconds_unanswered <= stall_timeout + CHECK_INTERVAL_SECONDS:
            await tick(CHECK_INTERVAL_SECONDS)
            self._seconds_unanswered += CHECK_INTERVAL_SECONDS
        scope.cancel()

    async def _keep_checking(
        self, replica: ReplicaService, on_pass: Callable[[], None]
    ) -> actors.Stalled | actors.Crashed:
        failures = FailureCount()
        while True:
            try:
                self._note(await replica.check())
                if self.latest.stall is not None:
                    return self.latest.stall
                failures.reset()
                on_pass()
            except actors.RemoteError as error:
                self._seconds_unanswered = 0
                failures.add()
                if failures.count == _MAX_FAILED_CHECKS:
                    message = f"check_health failed: {error}"
                    return actors.Crashed(error.type_name, message, error.remote_traceback)
            except (actors.ActorDied, actors.ActorUnreachable):
                pass  # The directory reports a death, and the silence is being counted.
            await tick(CHECK_INTERVAL_SECONDS)

    def _note(self, health: Health) -> None:
        cpu_share = (health.cpu_seconds - self.latest.cpu_seconds) / CHECK_INTERVAL_SECONDS
        idle_with_queue = health.ongoing - health.parked > 1 and cpu_share < _MOSTLY_WAITING_CPU_SHARE
        self._checks_queued_while_idle = self._checks_queued_while_idle + 1 if idle_with_queue else 0
        self.served_lately = health.arrivals != self.latest.arrivals
        self.latest, self._seconds_unanswered = health, 0
