"""A whole cluster in the test's own process, with faults. Start with `_cluster.py`.

The real head, nodes and workers run as groups of Trio tasks, on the in-memory network of `actors.testing`.
"""

from typing import TYPE_CHECKING

__all__ = ["SimulatedCluster", "open_simulated_cluster"]

if TYPE_CHECKING:
    from runtime.testing._cluster import SimulatedCluster, open_simulated_cluster
else:
    # Every run of pytest imports this package for its fixture, and most of them never open a cluster.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'runtime.testing' has no attribute {name!r}")
        from runtime.testing import _cluster

        return getattr(_cluster, name)

    def __dir__():
        return __all__
