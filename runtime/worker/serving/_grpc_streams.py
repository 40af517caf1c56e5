"""Running a gRPC method that takes a stream of requests, as the handler of a duplex call."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import wraps
from typing import Any, Self

import trio

from actors import EncodingError, wire
from runtime.model.serving._protobuf import MESSAGE_PREFIX, Rpc
from runtime.model.serving._request import HTTPError


def as_duplex_handler(handler: wire.MethodHandler, rpc: Rpc) -> wire.MethodHandler:
    @wraps(handler.function)
    async def serve(instance: object, duplex: wire.Duplex) -> None:
        arguments = (_Requests(duplex, rpc),)
        if handler.stream:
            await _send_replies(handler.iterate(instance, arguments, {}), duplex)
        else:
            duplex.send_nowait(await handler.call(instance, arguments, {}))

    return replace(handler, function=serve, stream=True)


class _Requests:
    """The method's argument. It is not a generator, so a read that is cancelled does not end it."""

    def __init__(self, duplex: wire.Duplex, rpc: Rpc) -> None:
        self._duplex = duplex
        self._rpc = rpc

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if (item := await self._duplex.receive()) is None:
            raise StopAsyncIteration
        try:
            return self._rpc.parse(item[len(MESSAGE_PREFIX) :])
        except EncodingError as error:
            raise HTTPError(400, str(error)) from None


async def _send_replies(replies: AsyncGenerator[Any, None], duplex: wire.Duplex) -> None:
    step = replies.asend(None)
    while True:
        try:
            reply = await step
        except StopAsyncIteration:
            return
        try:
            await duplex.send(reply)
            await trio.lowlevel.checkpoint()
        except BaseException as interruption:
            # The generator may be suspended inside its own nursery or cancel scope, which only it can unwind.
            step = replies.athrow(interruption)
        else:
            step = replies.asend(None)
