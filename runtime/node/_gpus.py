"""Dividing a machine's GPUs among the nodes that are started from one home."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from runtime.base._hardware import gpu_devices, known_gpus
from runtime.base._home import Home
from runtime.base._settings import ConfigError
from runtime.model._daemons import NodeSpec
from runtime.model._providers import INSTANCE_LABEL

logger = logging.getLogger("runtime")


@contextmanager
def claim_gpus(home: Home, spec: NodeSpec) -> Iterator[tuple[str, ...]]:
    """Yield CUDA's names for GPUs that no other node has. A node that was started by hand may get too few."""
    wanted, is_launched = int(spec.resources.get("GPU", 0)), INSTANCE_LABEL in spec.labels
    known = known_gpus(at_least=wanted) if wanted else []
    claimed: list[str] = []
    with ExitStack() as locks:
        for device in known or map(str, itertools.count() if is_launched else range(wanted)):
            if len(claimed) == wanted:
                break
            if lock := home.try_lock_gpu(device):
                locks.enter_context(lock)
                claimed.append(device)
        if len(claimed) < wanted and known:
            problem = f"wants {wanted} GPU, but only {len(claimed)} of this machine's {len(known)} are free"
            if is_launched:
                raise ConfigError(
                    f"The node {problem}; lower its type's max, or start the head with "
                    """--resources '{"GPU": 0}'."""
                )
            logger.warning("this node %s, as other nodes have the rest", problem)
        # With no GPU to be found, the amounts are only declared, as when one machine stands in for several.
        yield tuple(claimed) if known or is_launched else gpu_devices(spec.resources)
