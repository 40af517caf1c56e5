"""A grpcio client that takes one call on each line, and prints each answer and then the status.

It has a process of its own, since grpcio keeps threads and descriptors that leak checks would find.
"""

import json
import sys

import grpc
from google.protobuf import descriptor_pool, json_format, message_factory

# Imported for what they add to the descriptor pool.
import greeter_pb2  # noqa: F401  # isort: skip
from grpc_health.v1 import health_pb2  # noqa: F401  # isort: skip


def call(address, method, fields, metadata=None, timeout=30, take=None, raw=None):
    declared = descriptor_pool.Default().FindMethodByName(method.replace("/", "."))
    request_class, reply_class = map(
        message_factory.GetMessageClass, (declared.input_type, declared.output_type)
    )
    request = request_class(**fields).SerializeToString() if raw is None else bytes.fromhex(raw)
    pairs = [
        (key, bytes.fromhex(each) if key.endswith("-bin") else each) for key, each in (metadata or {}).items()
    ]
    options = {"metadata": pairs, "timeout": timeout}
    with grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        if declared.server_streaming:
            rpc = channel.unary_stream(f"/{method}", None, reply_class.FromString)(request, **options)
        else:
            rpc = channel.unary_unary(f"/{method}", None, reply_class.FromString).future(request, **options)
        try:
            for count, reply in enumerate(rpc if declared.server_streaming else [rpc.result()], start=1):
                say(*json_format.MessageToDict(reply).values())
                if count == take:
                    rpc.cancel()
        except grpc.RpcError:
            pass
        say({"code": rpc.code().name, "details": rpc.details(), **dict(rpc.trailing_metadata() or ())})


def say(value):
    print(json.dumps(value), flush=True)


if __name__ == "__main__":
    for line in sys.stdin:
        call(**json.loads(line))
