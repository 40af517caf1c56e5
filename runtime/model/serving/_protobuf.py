"""The messages of a gRPC method, as the user's generated module has registered them."""

from collections.abc import Iterable
from typing import Any

from actors import EncodingError
from actors.basics import dataclass
from actors.wire import ActorInterface

GRPC_ADVICE = "gRPC needs an extra; run pip install 'trio-actors[grpc]' on every node"
MESSAGE_PREFIX = b"m"
"""Goes before each message of a client's stream. A message may be empty, and an item of input may not."""


@dataclass(frozen=True)
class Rpc:
    label: str
    request: Any
    reply: Any
    takes_stream: bool
    file: Any
    """The descriptor of the .proto file that declares the method."""

    def read(self, body: bytes, headers: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return () if self.takes_stream else (self.parse(body),), {}

    def parse(self, body: bytes) -> Any:
        try:
            return self.request.FromString(body)
        except Exception:  # The type of the error depends on protobuf's implementation.
            raise EncodingError(f"the message is not a valid {self.request.DESCRIPTOR.full_name}") from None

    def write(self, value: Any) -> bytes:
        expected = self.reply.DESCRIPTOR.full_name
        if not isinstance(value, self.reply):
            raise EncodingError(
                f"expected {expected}, found {type(value).__name__} (in {self.label})", "return"
            )
        try:
            data: bytes = value.SerializeToString()
        except Exception as error:
            raise EncodingError(f"{error} (in {self.label})", "return") from error
        return data


def find_rpc(interface: ActorInterface, name: str, path: str) -> Rpc:
    """Look up the gRPC method at `path`, and check that the actor's method `name` matches its declaration."""
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    label = f"{interface.cls.__name__}.{name}"
    _, service_name, method_name = path.split("/")
    try:
        service = descriptor_pool.Default().FindServiceByName(service_name)
    except KeyError:
        raise ValueError(
            f"{label}: no service is named {service_name}; start the name with the .proto file's package, "
            "and import its _pb2 module at the top of the actor's"
        ) from None
    if (method := service.methods_by_name.get(method_name)) is None:
        raise ValueError(f"{label}: the methods of {service_name} are {', '.join(service.methods_by_name)}")
    declared = descriptor_pb2.MethodDescriptorProto()
    method.CopyToProto(declared)
    handler, takes_stream = interface.handlers[name], declared.client_streaming
    if takes_stream and (handler.blocking or handler.batching or handler.shielded):
        raise ValueError(
            f"{label}: {path[1:]} takes a stream of requests, so the method cannot be blocking, batched or "
            "shielded; make it an `async def`, and hand blocking work to a thread"
        )
    if declared.server_streaming != handler.stream:
        fix = "a stream; mark a generator @actors.stream" if declared.server_streaming else "one message"
        raise ValueError(f"{label}: {path[1:]} returns {fix}")
    try:
        [parameter] = (signature := interface.signature(name)).bind(None).arguments
    except TypeError:
        what = "an async iterator of the requests" if takes_stream else "the request's message"
        raise ValueError(f"{label} must take one argument, {what}") from None
    request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
    if takes_stream and signature.parameters[parameter].annotation is request:
        raise ValueError(
            f"{label}: {path[1:]} takes a stream; write `{parameter}: AsyncIterator[{request.__name__}]`"
        )
    return Rpc(label, request, reply, takes_stream, service.file)


def files_of(descriptors: Iterable[Any]) -> tuple[bytes, ...]:
    """Return these compiled .proto files and all that they import, each after its own imports."""
    found: dict[str, bytes] = {}

    def visit(file: Any) -> None:
        if file.name not in found:
            for dependency in file.dependencies:
                visit(dependency)
            found[file.name] = file.serialized_pb

    for each in descriptors:
        visit(each)
    return tuple(found.values())
