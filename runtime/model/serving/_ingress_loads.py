"""The few numbers that the ingress processes of one node must all know, in memory that they share."""

import math
import mmap
from typing import Self

_COLUMNS = 5
_NUMBER_BYTES = 8


class IngressLoads:
    """Each ingress writes only at its own place in each column, so nothing needs a lock."""

    def __init__(self, memory: bytearray | mmap.mmap) -> None:
        numbers: memoryview[float] = memoryview(memory).cast("d")
        count = len(numbers) // _COLUMNS
        self.last_arrivals = numbers[:count]
        """When each had its latest request, by `time.monotonic`, which is the same in every process."""
        self.requests = numbers[count : 2 * count]
        self.connections = numbers[2 * count : 3 * count]
        self.upload_bytes = numbers[3 * count : 4 * count]
        self.reply_bytes = numbers[4 * count :]

    @staticmethod
    def size_for(count: int) -> int:
        return count * _COLUMNS * _NUMBER_BYTES

    @classmethod
    def open(cls, fd: int | None) -> Self:
        """Map the node's file. An ingress that is alone on its node has none."""
        if fd is not None:
            return cls(mmap.mmap(fd, 0))
        loads = cls(bytearray(cls.size_for(1)))
        loads.last_arrivals[0] = -math.inf
        return loads

    def clear(self, place: int) -> None:
        """Forget what an ingress held, as it has ended."""
        for column in self.requests, self.connections, self.upload_bytes, self.reply_bytes:
            column[place] = 0
