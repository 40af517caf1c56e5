"""Tasks and actors that use shared values, and report how they hold them."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import numpy
import psutil
import trio

import actors
import runtime
from actors import wire
from runtime.client.session._session import current_session

FILE_PREFIX = "/memfd:trio-actors-shared-"


@dataclass
class Table:
    name: str
    rows: numpy.ndarray


class Columns(TypedDict):
    rows: numpy.ndarray


def ramp(length=100_000):
    return numpy.arange(length, dtype=numpy.float64)


def file_of(array):
    """The inode of the shared file that the array is mapped from, or None if it has memory of its own."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *path = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end:
            return int(inode) if path and path[0].startswith(FILE_PREFIX) else None
    raise AssertionError("the array is not in memory")


def files_held_by(pid):
    """The inodes of the shared files that a process has open. Each mapping keeps its file open too."""
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(FILE_PREFIX):
                found.add(link.stat().st_ino)
    return found


def echo(value):
    return value


def total(array):
    return float(array.sum())


def describe(array, _=None):
    return total(array), file_of(array)


def describe_first(item):
    return describe(item.rows if isinstance(item, Table) else item[0])


def describe_numbers(value):
    if hasattr(value, "nnz"):
        return describe(value.data)
    return describe(value["x"].chunk(0).to_numpy() if hasattr(value, "schema") else value["x"].to_numpy())


def increment(array, _=None):
    array += 1
    return array


def typed(table: Table, columns: Columns, words: list[str], counts: dict[str, int] | None, data: bytes):
    return table.name, file_of(table.rows), file_of(columns["rows"]), len(words), len(counts), len(data)


def wants_ints(words: list[int]):
    return len(words)


def share_in_plain_task():
    cluster = runtime.sync.current_cluster()
    with cluster.share(ramp()) as shared:
        return file_of(shared), cluster.run(describe, shared)


class Keeper(actors.Actor):
    def __init__(self, value: Any = None) -> None:
        self.value = value
        self.log = []

    async def keep(self, value: Any) -> None:
        self.value = value
        self.log.append(type(value).__name__)

    async def get(self) -> Any:
        return self.value

    async def get_log(self) -> list[str]:
        return self.log

    async def describe(self, array: Any = None) -> Any:
        return describe(self.value if array is None else array)

    async def describe_first(self, item: Any) -> Any:
        return describe_first(item)

    async def element(self, array: Any, index: int) -> float:
        return float(array[index])

    async def increment_and_total_both(self, array: Any) -> tuple[float, float]:
        return total(increment(array)), total(self.value)

    async def pass_to(self, other: "Keeper") -> None:
        await other.keep(self.value)

    async def pid(self) -> int:
        return os.getpid()

    async def eat(self, size: int) -> None:
        self.food = b"x" * size
        await trio.sleep_forever()

    async def name_of_value(self) -> bytes:
        """A message that names the value, which stands for one that is slow to arrive."""
        return wire.ValueCodec(Any).encode(self.value, current_session().endpoint)

    async def open_name(self, message: bytes) -> None:
        decode = wire.ValueCodec(Any).decode
        self.value = await wire.decode_fetching(decode, message, current_session().endpoint)

    async def traffic(self) -> tuple[str, int]:
        """This host's address, and the bytes that it has received from other hosts."""
        counters = psutil.net_io_counters(pernic=True)["eth0"]
        return wire.parse_url(current_session().endpoint.address.url)[0], counters.bytes_recv

    @actors.stream
    async def repeat(self, value: Any, times: int) -> AsyncIterator[Any]:
        for _ in range(times):
            yield self.value if value is None else value

    @actors.batched(max_size=4, max_wait=0.01)
    async def totals(self, arrays: list[Any]) -> list[float]:
        return [total(each) for each in arrays]


class Owner(Keeper):
    """Shares a value of its own, for as long as it lives."""

    @asynccontextmanager
    async def lifespan(self):
        async with runtime.current_cluster().share(ramp(self.value)) as self.value:
            yield

    async def tell(self, other: Keeper) -> None:
        await actors.tell(other.keep, self.value)
