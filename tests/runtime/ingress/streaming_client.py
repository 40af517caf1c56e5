"""Calls with streams of requests by grpcio's client. Each line of stdin is an order, and gets one line back.

It has a process of its own, since grpcio keeps threads and descriptors that leak checks would find.
"""

import asyncio
import json
import sys
from contextlib import suppress

import grpc
from greeter_pb2 import Answer, Question

calls = {}


async def begin(id, address, method, timeout=30):
    channel = grpc.aio.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
    make = channel.stream_stream if method.endswith("Chat") else channel.stream_unary
    calls[id] = (
        channel,
        make(method, None, Answer.FromString)(metadata=[("x-request-id", id)], timeout=timeout),
    )


async def send(id, raw=None, **fields):
    with suppress(grpc.RpcError, asyncio.InvalidStateError):
        await calls[id][1].write(
            Question(**fields).SerializeToString() if raw is None else bytes.fromhex(raw)
        )


async def flood(id, most):
    """Send 64 KiB messages until one is held up for a while, and return how many that was."""
    for count in range(most):
        if not (await asyncio.wait([asyncio.create_task(send(id, name="x" * 65536))], timeout=0.5))[0]:
            return count
    return most


async def read(id):
    return (await calls[id][1].read()).text


async def end(id):
    await calls[id][1].done_writing()


async def cancel(id):
    calls[id][1].cancel()


async def finish(id):
    """Return the remaining answers, and the status."""
    (channel, call), answers = calls.pop(id), []
    with suppress(grpc.RpcError, asyncio.CancelledError):
        if isinstance(call, grpc.aio.StreamUnaryCall):
            answers.append((await call).text)
        else:
            while (answer := await call.read()) is not grpc.aio.EOF:
                answers.append(answer.text)
    status = (await call.code()).name
    await channel.close()
    return answers, status


async def main():
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, id, options = json.loads(line)
        print(json.dumps(await globals()[name](id, **options)), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
