"""What an ingress has been asked lately, from which it knows how long to go on when its node stops."""

import asyncio
import math
from typing import Any

from actors.wire import BoundedDict
from runtime.ingress._admission import Caller

LONGEST_NOTICE_SECONDS = 5.0
"""A client that still sends requests after this long is not watching the node's readiness."""
_FAILED_PROBES = 3  # The default of HAProxy and of Kubernetes.
_LONGEST_WAIT_FOR_PROBES_SECONDS = 20.0


class Traffic:
    """Times are from `time.monotonic`."""

    def __init__(self) -> None:
        self.running: dict[Caller, asyncio.Task[Any] | None] = {}
        """The HTTP and gRPC requests in flight to deployments."""
        self.last_arrival = -math.inf
        self._probes: BoundedDict[str | None, tuple[float, ...]] = BoundedDict(64)

    def begin(self, caller: Caller, now: float) -> None:
        """Call this in the request's task, and remove the caller from `running` when it ends."""
        self.running[caller] = asyncio.current_task()
        self.last_arrival = now

    def note_probe(self, client: str | None, now: float) -> None:
        self._probes.put(client, (*(self._probes.get(client) or ())[-2:], now))

    def time_for_probes(self, now: float) -> float:
        """When every load balancer that probes this node will have given up on it, if it fails from `now`."""
        latest = -math.inf
        for times in self._probes.values():
            latest = max(latest, times[-1])
            if len(times) == 3:
                shorter, longer = sorted((times[1] - times[0], times[2] - times[1]))
                # Probes that are irregular, or have ceased, came from a person or a script.
                if longer <= 1.5 * shorter and now - times[2] <= 1.5 * longer:
                    latest = max(latest, now + min(_FAILED_PROBES * longer, _LONGEST_WAIT_FOR_PROBES_SECONDS))
        return latest
