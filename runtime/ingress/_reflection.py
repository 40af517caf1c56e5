"""gRPC's reflection, by which tools such as grpcurl learn the services. It is imported at its first use.

Each deployment's exposure has its compiled .proto files, so the ingress needs none of the user's code. Each
deployment gets a pool of its own, as two may define one name differently.
"""

from collections.abc import AsyncIterator, Iterable
from functools import cache, lru_cache
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from runtime.model.serving._exposure import Exposure
from runtime.model.serving._protobuf import files_of

_OWN_SERVICES = (
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)


async def answer(message: bytes, exposures: dict[str, Exposure]) -> bytes:
    """Answer one request about these deployments. Versions v1 and v1alpha have the same messages."""
    request = reflection_pb2.ServerReflectionRequest.FromString(message)
    # A deployment that an earlier release stored has no files until it is deployed again.
    described = {name: each for name, each in sorted(exposures.items()) if each.grpc_files}
    services = {*_OWN_SERVICES, *(name for each in described.values() for name in each.grpc_services)}
    pools = _pools(tuple((name, each.grpc_files) for name, each in described.items()))
    # Another deployment may have an older copy of a service's file, so ask the one that serves it first.
    symbol = request.file_containing_symbol + "."
    owners = [
        name
        for name, each in described.items()
        if any(symbol.startswith(f"{service}.") for service in each.grpc_services)
    ]
    for name in (*owners, *pools):
        servicer = reflection.aio.ReflectionServicer(services, pools[name])
        [response] = [each async for each in servicer.ServerReflectionInfo(_only(request), None)]
        if not response.HasField("error_response"):
            break
    data: bytes = response.SerializeToString()
    return data


async def _only(request: Any) -> AsyncIterator[Any]:
    yield request


@lru_cache(maxsize=8)
def _pools(deployments: tuple[tuple[str, tuple[bytes, ...]], ...]) -> dict[str, DescriptorPool]:
    taken: dict[str, FileDescriptorProto] = {}
    return {name: _pool(name, files, taken) for name, files in (("", _own_files()), *deployments)}


def _pool(deployment: str, files: Iterable[bytes], taken: dict[str, FileDescriptorProto]) -> DescriptorPool:
    """Clients know a file by its name, so one that differs from another of that name is put in a folder."""
    pool = DescriptorPool()
    names: dict[str, str] = {}
    for file in map(FileDescriptorProto.FromString, files):
        file.dependency[:] = [names[each] for each in file.dependency]
        original = file.name
        while taken.setdefault(file.name, file) != file:
            file.name = f"{deployment}/{file.name}"
        names[original] = file.name
        pool.Add(file)
    return pool


@cache
def _own_files() -> tuple[bytes, ...]:
    alpha = text_format.MessageToString(
        FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb)
    )
    # grpcio has only the file of v1alpha.
    v1 = text_format.Parse(alpha.replace("v1alpha", "v1"), FileDescriptorProto())
    return *files_of([health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]), v1.SerializeToString()
