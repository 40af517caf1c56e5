"""The actor of the tests of TLS."""

import os

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.wrappers_pb2 import StringValue

import actors
import runtime

_TEXT = ".google.protobuf.StringValue"
descriptor_pool.Default().Add(
    descriptor_pb2.FileDescriptorProto(
        name="under_tls.proto",
        package="test",
        dependency=["google/protobuf/wrappers.proto"],
        service=[
            {"name": "Service", "method": [{"name": "Shout", "input_type": _TEXT, "output_type": _TEXT}]}
        ],
    )
)


class Service(actors.Actor):
    @runtime.endpoint
    async def echo(self, text: str) -> str:
        return text

    @runtime.grpc_method("test.Service/Shout")
    async def shout(self, text: StringValue) -> StringValue:
        return StringValue(value=text.value.upper())

    async def call_back(self, caller: "Service") -> str:
        print({name: value for name, value in os.environ.items() if name.startswith("RUNTIME_")})
        return await caller.echo("back")
