"""What protoc would make of `service Echo { rpc Size (BytesValue) returns (Int64Value); }`."""

from google.protobuf import descriptor_pb2, descriptor_pool, wrappers_pb2

Payload = wrappers_pb2.BytesValue
Size = wrappers_pb2.Int64Value
PATH = "/benchmark.Echo/Size"

_file = descriptor_pb2.FileDescriptorProto(
    name="benchmark.proto", package="benchmark", dependency=[wrappers_pb2.DESCRIPTOR.name], syntax="proto3"
)
_file.service.add(name="Echo").method.add(
    name="Size", input_type=f".{Payload.DESCRIPTOR.full_name}", output_type=f".{Size.DESCRIPTOR.full_name}"
)
descriptor_pool.Default().AddSerializedFile(_file.SerializeToString())


def add_to_server(servicer, server):
    import grpc

    handler = grpc.unary_unary_rpc_method_handler(servicer.Size, Payload.FromString, Size.SerializeToString)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("benchmark.Echo", {"Size": handler})]
    )
