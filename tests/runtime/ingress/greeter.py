"""Actors that serve greeter.proto, whose module a fixture generates."""

import os
from collections.abc import AsyncIterator

import trio
from greeter_pb2 import Answer, Question

import actors
import runtime
from tests.runtime.ingress.cast import Traced


class Greeter(Traced, concurrency=8):
    @runtime.grpc_method("demo.Greeter/Greet")
    async def greet(self, question: Question) -> Answer:
        if question.then == "mistype":
            return question
        await self._carry_on(question)
        request = runtime.current_request()
        if question.then == "show bytes":
            return Answer(text=request.headers["seal-bin"].hex())
        return Answer(text=f"{request.headers.get('greeting', 'hello')} {question.name}")

    @runtime.grpc_method("demo.Greeter/Spell")
    @actors.stream
    async def spell(self, question: Question) -> AsyncIterator[Answer]:
        for letter in question.name:
            yield Answer(text=letter)
        await self._carry_on(question)

    @runtime.grpc_method("demo.Greeter/Shout")
    @actors.batched()
    async def shout(self, questions: list[Question]) -> list[Answer]:
        return [Answer(text=each.name.upper()) for each in questions]

    @runtime.endpoint
    async def pid(self) -> int:
        return os.getpid()

    async def _carry_on(self, question):
        if question.then == "raise":
            raise ValueError("password=hunter2")
        if question.then == "overload":
            raise actors.Overloaded("further down")
        if question.then.isdigit():
            raise runtime.HTTPError(int(question.then), question.name)
        if question.then == "hang":
            with self.tracing(question.name):
                await trio.sleep_forever()


class Vault(actors.Actor):
    @runtime.grpc_method("demo.Vault/Open")
    @actors.blocking
    def open(self, question: Question) -> Answer:
        return Answer(text="gold")
