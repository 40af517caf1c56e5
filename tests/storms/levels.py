"""Whether each long-lived process's memory and descriptors stay level."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from statistics import median

import psutil
import trio

from tests.storms.cluster import family_of

MIB = 1024**2
# Tables of recent deaths grow until they reach their limits, which takes this load longer than a soak.
_MEMORY_SLACK = 6 * MIB
# An agent holds about eight for each worker, and workers come and go.
_DESCRIPTOR_SLACK = 10


@dataclass(frozen=True)
class Level:
    """Each pair is from the second and the last quarter of the process's life. The first is its warm-up."""

    name: str
    memory: tuple[float, float]
    descriptors: tuple[int, int]

    @classmethod
    def of(cls, name, samples):
        quarter = len(samples) // 4
        parts = samples[quarter : 2 * quarter], samples[-quarter:]
        return cls(
            name,
            tuple(median(memory for memory, _ in part) for part in parts),
            tuple(min(descriptors for _, descriptors in part) for part in parts),
        )

    @property
    def grows(self):
        return (
            self.memory[1] - self.memory[0] > _MEMORY_SLACK
            or self.descriptors[1] - self.descriptors[0] > _DESCRIPTOR_SLACK
        )

    def __str__(self):
        (memory, last_memory), (descriptors, last_descriptors) = self.memory, self.descriptors
        return (
            f"{self.name:32} {memory / MIB:6.1f} to {last_memory / MIB:6.1f} MiB, "
            f"{descriptors:3} to {last_descriptors:3} descriptors{'  GROWS' if self.grows else ''}"
        )


class Gauge:
    def __init__(self):
        self._samples = defaultdict(list)
        self._names = {}
        self._rounds = 0

    async def watch(self, cluster, interval):
        while True:
            roots = {name: client.pid for name, client in cluster.clients.items()}
            for host, home in cluster.homes.items():
                roots |= {f"{host.name} {daemon.role}": daemon.pid for daemon in home.running()}
            self.sample(roots)
            await trio.sleep(interval)

    def sample(self, roots):
        """Of each named process and its descendants."""
        self._rounds += 1
        for name, pid in roots.items():
            for process in family_of(pid):
                with suppress(psutil.Error):
                    self._names[process] = name if process.pid == pid else f"{name}/{process.name()}"
                    if process.status() != psutil.STATUS_ZOMBIE:
                        self._samples[process].append((process.memory_info().rss, process.num_fds()))

    def levels(self):
        """Of the processes that lived for half of the time or more."""
        return [
            Level.of(self._names[process], samples)
            for process, samples in self._samples.items()
            if len(samples) >= max(4, self._rounds / 2)
        ]
