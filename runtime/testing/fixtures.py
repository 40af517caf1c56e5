"""The pytest plug-in, which pytest finds by itself."""

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import pytest

import runtime.testing
from actors.testing._plugin import open_for_test, trio_fixture

if TYPE_CHECKING:
    from runtime.testing import SimulatedCluster


@trio_fixture
async def _trio_simulated_cluster(cluster_seed: int) -> "AsyncIterator[SimulatedCluster]":
    async with runtime.testing.open_simulated_cluster(seed=cluster_seed) as opened:
        yield opened


@pytest.fixture
def cluster_seed() -> int:
    """The seed of `simulated_cluster`. Vary it with `@pytest.mark.parametrize("cluster_seed", range(20))`."""
    return 0


@pytest.fixture
def simulated_cluster(request: pytest.FixtureRequest, cluster_seed: int) -> "Iterator[SimulatedCluster]":
    """A simulated cluster of two nodes. On Trio, ask for `autojump_clock` too, and waiting takes no time."""
    yield from open_for_test(
        request, "_trio_simulated_cluster", lambda: runtime.testing.open_simulated_cluster(seed=cluster_seed)
    )
