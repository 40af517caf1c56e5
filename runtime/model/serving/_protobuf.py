"""The messages of a gRPC method, as the user's generated module has registered them."""

from dataclasses import dataclass
from typing import Any

from actors import EncodingError
from actors.wire import ActorInterface

GRPC_ADVICE = "gRPC needs an extra; run pip install 'trio-actors[grpc]' on every node"


@dataclass(frozen=True)
class Rpc:
    label: str
    request: Any
    reply: Any

    def read(self, body: bytes, headers: object) -> tuple[tuple[Any], dict[str, Any]]:
        try:
            return (self.request.FromString(body),), {}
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
    if declared.client_streaming:
        raise ValueError(f"{label}: {path[1:]} takes a stream of requests, which is not supported")
    if declared.server_streaming != interface.handlers[name].stream:
        fix = "a stream; mark a generator @actors.stream" if declared.server_streaming else "one message"
        raise ValueError(f"{label}: {path[1:]} returns {fix}")
    try:
        interface.signature(name).bind(None)
    except TypeError:
        raise ValueError(f"{label} must take one argument, the request's message") from None
    return Rpc(label, *map(message_factory.GetMessageClass, (method.input_type, method.output_type)))
