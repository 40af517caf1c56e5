"""A deployment with an ASGI app and a gRPC method, in front of another deployment."""

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.wrappers_pb2 import StringValue
from shop import Prices

import actors
import runtime

TEXT = ".google.protobuf.StringValue"
descriptor_pool.Default().Add(
    descriptor_pb2.FileDescriptorProto(
        name="front.proto",
        package="shop",
        dependency=["google/protobuf/wrappers.proto"],
        service=[{"name": "Front", "method": [{"name": "Price", "input_type": TEXT, "output_type": TEXT}]}],
    )
)


class Front(actors.Actor):
    def __init__(self, prices: Prices):
        self.prices = prices

    @runtime.grpc_method("shop.Front/Price")
    async def price(self, name: StringValue) -> StringValue:
        return StringValue(value=await self.prices.price(name.value))

    @runtime.asgi
    def app(self):
        async def answer(scope, receive, send):
            if scope["type"] == "http":
                price = await self.prices.price(scope["path"].rpartition("/")[2])
                await send({"type": "http.response.start", "status": 200, "headers": []})
                await send({"type": "http.response.body", "body": price.encode()})

        return answer
