"""What a node agent gives a worker process: its configuration, and the memory that they share."""

from abc import abstractmethod
from dataclasses import field
from functools import cache

import actors
from actors import Cause
from actors.basics import dataclass
from actors.wire import WITNESSED_BYTES, Address, GroupView, ProcessSnapshot, ValueCodec
from runtime.base._settings import Settings
from runtime.model._env_layout import Folders
from runtime.model._specs import Assignment
from runtime.services._base import SystemService

WORKER_ENTRY = "runtime.worker._rehearsal:main"

# The started calls and kept replies, then one byte that the worker's loop keeps changing, then room for
# the snapshot of a stuck worker.
PULSE_OFFSET = WITNESSED_BYTES
SNAPSHOT_OFFSET = PULSE_OFFSET + 1
MEMORY_SIZE = SNAPSHOT_OFFSET + 32 * 1024


@dataclass(frozen=True)
class NodeConfig:
    """The configuration that all the workers of a node share."""

    token: str = field(repr=False)
    host: str
    agent: Address
    head: Address
    http_url: str
    settings: Settings
    grpc_address: str | None = None
    gpu_devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerBoot:
    node: NodeConfig
    assignment: Assignment
    code_folder: str | None
    env_folders: Folders = field(default_factory=Folders)
    heads: GroupView | None = None


BOOT = ValueCodec(WorkerBoot, "boot")


@cache
def snapshot_codec() -> ValueCodec:
    return ValueCodec(ProcessSnapshot, "snapshot")


class WorkerService(SystemService):
    """Runs in each worker, and lets the node agent end the actor there."""

    published_as = "worker"

    @actors.idempotent
    @abstractmethod
    async def halt(self, cause: Cause) -> None:
        """Begin to end the actor. The end is graceful only if `cause` is `Stopped`."""
