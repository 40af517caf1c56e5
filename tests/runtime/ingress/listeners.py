"""Actors that serve the services of greeter.proto whose clients send streams."""

import asyncio
import os
from collections.abc import AsyncIterator

import trio
from greeter_pb2 import Answer, Question

import actors
import runtime
from tests.runtime.ingress.cast import Traced


class _Listener(Traced):
    @runtime.endpoint
    async def pid(self) -> int:
        return os.getpid()

    async def _collect(self, questions):
        names = []
        with self.tracing(runtime.current_request().id):
            async for question in questions:
                if question.then == "enough":
                    break
                await self._obey(question)
                names.append(question.name[:10])
        self._trace.append(f"{runtime.current_request().id} finished")
        return Answer(text="+".join(names) or "nothing")

    async def _obey(self, question):
        if question.then == "raise":
            raise ValueError("password=hunter2")
        if question.then == "hang":
            await self._sleep(3600)


class TrioListener(_Listener):
    _sleep = staticmethod(trio.sleep)

    @runtime.grpc_method("demo.TrioListener/Collect")
    async def collect(self, questions: AsyncIterator[Question]) -> Answer:
        return await self._collect(questions)

    @runtime.grpc_method("demo.TrioListener/Chat")
    @actors.stream
    async def chat(self, questions: AsyncIterator[Question]) -> AsyncIterator[Answer]:
        with self.tracing(runtime.current_request().id), trio.move_on_after(3600):
            async for question in questions:
                await self._obey(question)
                yield question if question.then == "mistype" else Answer(text=question.name.upper())


class AsyncioListener(_Listener, loop="asyncio"):
    _sleep = staticmethod(asyncio.sleep)

    @runtime.grpc_method("demo.AsyncioListener/Collect")
    async def collect(self, questions: AsyncIterator[Question]) -> Answer:
        return await self._collect(questions)

    @runtime.grpc_method("demo.AsyncioListener/Chat")
    @actors.stream
    async def chat(self, questions: AsyncIterator[Question]) -> AsyncIterator[Answer]:
        with self.tracing(runtime.current_request().id):
            async with asyncio.timeout(3600):
                async for question in questions:
                    await self._obey(question)
                    yield question if question.then == "mistype" else Answer(text=question.name.upper())
