"""How many ingress processes a node runs, and the sockets over which the kernel spreads its connections."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from actors.basics import dataclass
from runtime.base._platform import open_anonymous_file, share_port, usable_cpus
from runtime.base._settings import Settings
from runtime.model.serving._ingress_loads import IngressLoads

logger = logging.getLogger("runtime")

_CPUS_FOR_EACH = 4
"""A busy ingress fills one core, and the replicas that keep it busy need several."""
_MOST_BY_DEFAULT = 8


@dataclass(frozen=True)
class IngressFiles:
    """The descriptors that a node holds for its ingresses, so that they outlast any of them."""

    listeners: list[int]
    """One for each ingress, all on the same port."""
    grpc_reservation: int
    loads: int | None = None
    """The file of the `IngressLoads`, if there are several ingresses."""

    def given_to(self, place: int) -> list[int]:
        return [self.listeners[place], self.grpc_reservation, *([] if self.loads is None else [self.loads])]


@contextmanager
def open_ingress_files(
    listener: int, grpc_reservation: int, settings: Settings, *, can_share_port: bool
) -> Iterator[IngressFiles]:
    by_cpus = min(int(usable_cpus() // _CPUS_FOR_EACH), _MOST_BY_DEFAULT)
    wanted = (settings.ingress_processes or by_cpus) if can_share_port else 1
    listeners, loads = [listener], None
    with ExitStack() as stack:
        try:
            while len(listeners) < wanted:
                listeners.append(stack.enter_context(share_port(listener)).fileno())
        except OSError as error:
            if settings.ingress_processes:
                logger.warning("running %d of %d ingress processes: %s", len(listeners), wanted, error)
        if len(listeners) > 1:
            stack.callback(os.close, loads := open_anonymous_file(IngressLoads.size_for(len(listeners))))
        yield IngressFiles(listeners, grpc_reservation, loads)
