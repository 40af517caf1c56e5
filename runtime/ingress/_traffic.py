"""What a node has been asked lately, from which its ingresses know how long to go on when it stops."""

import asyncio
import math
from typing import Any

from actors.wire import BoundedDict
from runtime.ingress._admission import Caller
from runtime.model.serving._ingress_loads import IngressLoads
from runtime.services._ingress import Probe

LONGEST_NOTICE_SECONDS = 5.0
"""A client that still sends requests after this long is not watching the node's readiness."""
_FAILED_PROBES = 3  # The default of HAProxy and of Kubernetes.
_LONGEST_WAIT_FOR_PROBES_SECONDS = 20.0


class Traffic:
    """Times are from `time.monotonic`."""

    def __init__(self, loads: IngressLoads | None = None, place: int = 0) -> None:
        self.running: dict[Caller, asyncio.Task[Any] | None] = {}
        """The HTTP and gRPC requests in flight from this ingress to deployments."""
        self._loads = loads or IngressLoads.open(None)
        self._place = place
        self._probes: BoundedDict[str | None, tuple[Probe, ...]] = BoundedDict(64)

    @property
    def last_arrival(self) -> float:
        """When any ingress of the node last had a request."""
        return max(self._loads.last_arrivals)

    @property
    def is_node_busy(self) -> bool:
        return any(self._loads.requests)

    def begin(self, caller: Caller, task: asyncio.Task[Any] | None, now: float) -> None:
        self.running[caller] = task
        self._loads.requests[self._place] = len(self.running)
        self._loads.last_arrivals[self._place] = now

    def end(self, caller: Caller) -> None:
        self.running.pop(caller, None)
        self._loads.requests[self._place] = len(self.running)

    def count_connections(self, own: int) -> int:
        """Note how many connections this ingress serves, and return how many the node does."""
        self._loads.connections[self._place] = own
        return int(sum(self._loads.connections))

    def note_probe(self, client: str | None, when: float) -> None:
        self._probes.put(client, tuple(sorted({*(self._probes.get(client) or ()), (client, when)})[-3:]))

    def recent_probes(self) -> list[Probe]:
        return [each for probes in self._probes.values() for each in probes]

    def time_for_probes(self, now: float) -> float:
        """When every load balancer that probes this node will have given up on it, if it fails from `now`."""
        latest = -math.inf
        for probes in self._probes.values():
            times = [when for _, when in probes]
            latest = max(latest, times[-1])
            if len(times) == 3:
                shorter, longer = sorted((times[1] - times[0], times[2] - times[1]))
                # Probes that are irregular, or have ceased, came from a person or a script.
                if longer <= 1.5 * shorter and now - times[2] <= 1.5 * longer:
                    latest = max(latest, now + min(_FAILED_PROBES * longer, _LONGEST_WAIT_FOR_PROBES_SECONDS))
        return latest
