"""What a node agent gives a worker process: its orders, and the memory that they share."""

from dataclasses import dataclass, field

import actors
from actors import Cause
from actors.wire import MARKS_SIZE, Address, Cell, ValueCodec
from runtime.base._settings import Settings
from runtime.model._specs import Assignment
from runtime.worker._activation import Folders

WORKER = "worker"
WORKER_ENTRY = "runtime.worker._rehearsal:main"

# The marks, then one byte that the worker's loop keeps changing, then room for a stuck worker's snapshot.
PULSE_OFFSET = MARKS_SIZE
SNAPSHOT_OFFSET = PULSE_OFFSET + 1
MEMORY_SIZE = SNAPSHOT_OFFSET + 32 * 1024


@dataclass(frozen=True)
class NodeFacts:
    """The same for every worker of a node."""

    token: str = field(repr=False)
    host: str
    agent: Address
    head: Address
    http_url: str
    settings: Settings
    grpc_address: str | None = None
    gpu_devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Boot:
    node: NodeFacts
    assignment: Assignment
    code_folder: str | None
    beside_asyncio: bool = False
    """Whether Trio runs as a guest on an asyncio loop."""
    env_folders: Folders = field(default_factory=Folders)


BOOT = ValueCodec(Boot, "boot")


class Worker(actors.Actor, grace=0):
    """In each worker process, takes the agent's orders about the actor there."""

    def __init__(self, cell: Cell) -> None:
        self._cell = cell

    @actors.idempotent
    async def halt(self, cause: Cause) -> None:
        self._cell.halt(cause)
