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
from runtime.model._specs import ActorSpec, Assignment
from runtime.services._base import SystemService

WORKER_ENTRY = "runtime.worker._rehearsal:main"

# The started calls and kept replies, then the pulse, then room for the snapshot of a stuck worker.
_PULSE = slice(WITNESSED_BYTES, WITNESSED_BYTES + 4)
SNAPSHOT_OFFSET = _PULSE.stop
MEMORY_SIZE = SNAPSHOT_OFFSET + 32 * 1024


def read_pulse(memory: memoryview) -> int:
    """The pulse is a number that a worker's loop changes, to show the node agent that it is not blocked.

    It is zero until the user's code may run, and odd if a replica had requests at its latest change.
    """
    return int.from_bytes(memory[_PULSE])


def change_pulse(memory: memoryview, is_busy: bool = False) -> None:
    memory[_PULSE] = (2 * (read_pulse(memory) // 2 % 2**30 + 1) + is_busy).to_bytes(4)


def stall_timeout_of(spec: ActorSpec, settings: Settings) -> float:
    return spec.program.stall_timeout or settings.stall_timeout


def replica_pulse_seconds(spec: ActorSpec, settings: Settings) -> float:
    """A replica changes its pulse this often. Other workers do so only when their node agent asks."""
    return min(settings.silence_timeout / 2, max(0.5, stall_timeout_of(spec, settings) / 20))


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

    @actors.idempotent
    @abstractmethod
    async def pulse(self) -> None:
        """Change the pulse, because a caller wants to know whether this worker has stalled."""
