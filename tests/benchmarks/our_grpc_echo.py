"""Apart, so that only the rows that need protobuf pay for importing it."""

import runtime
from tests.benchmarks import echo_proto
from tests.benchmarks.ours import Echo


class GrpcEcho(Echo):
    @runtime.grpc_method(echo_proto.PATH)
    async def size_over_grpc(self, payload):
        return echo_proto.Size(value=len(payload.value))
