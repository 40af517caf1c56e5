"""Carrying a gRPC call whose client sends a stream, over a duplex call to a replica. It runs on asyncio."""

import asyncio
from typing import Any, TypeAlias

import grpc

from actors import wire
from runtime.ingress._failures import Failure
from runtime.model.serving._protobuf import MESSAGE_PREFIX

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Relay:
    """Passes messages both ways. Each is read only when the other side has room, which slows its sender."""

    def __init__(self, call: wire.DuplexCall, context: Context, seconds: float) -> None:
        self._call = call
        self._context = context
        self._seconds = seconds
        self._timeout = asyncio.timeout(seconds)
        self._is_reading = False
        self._is_writing = False

    async def run(self) -> None:
        parent = asyncio.current_task()
        assert parent is not None
        try:
            async with self._timeout, asyncio.TaskGroup() as tasks:
                requests = tasks.create_task(self._pass_requests(parent))
                await self._pass_replies()
                requests.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from group.exceptions[0].__cause__
        except TimeoutError:
            if self._is_reading or self._is_writing:
                raise Failure(408, f"no message passed either way for {self._seconds:g} s") from None
            raise
        finally:
            self._call.cancel()

    async def _pass_requests(self, parent: asyncio.Task[Any]) -> None:
        call, context = self._call, self._context
        while True:
            await call.wait_until_wanted()
            self._is_reading = True
            message = await context.read()
            self._is_reading = False
            if not isinstance(message, bytes):
                break
            self._note_progress()
            call.send_nowait(MESSAGE_PREFIX + message)
        # grpcio also reports the end when the client cancels or vanishes, and cancels the call's task a
        # moment later. Another read waits behind that news. Otherwise half an upload would look whole.
        await context.read()
        if not parent.cancelling():
            call.end_input()

    async def _pass_replies(self) -> None:
        while (reply := await self._call.receive()) is not None:
            self._note_progress()
            self._is_writing = True
            await self._context.write(reply)
            self._is_writing = False

    def _note_progress(self) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds)
