from abc import abstractmethod

import pytest
import trio

import actors
from runtime.services._base import SystemService


class GreeterService(SystemService):
    @actors.idempotent
    @abstractmethod
    async def greet(self) -> int: ...

    @actors.shielded
    @abstractmethod
    async def finish(self) -> None: ...


class Greeter(GreeterService):
    def __init__(self) -> None:
        self.has_finished = False

    async def greet(self) -> int:
        if actors.current_incarnation() == 1:
            actors.exit(RuntimeError("first"))
            await trio.sleep_forever()
        return actors.current_incarnation()

    async def finish(self) -> None:
        await trio.sleep(10)
        self.has_finished = True

    async def check_finished(self) -> bool:
        return self.has_finished


async def test_a_method_is_idempotent_if_the_abstract_one_is(supervisor, autojump_clock):
    greeter = await supervisor.spawn(Greeter)
    assert await greeter.greet() == 2


async def test_a_method_is_shielded_if_the_abstract_one_is(supervisor, autojump_clock):
    greeter = await supervisor.spawn(Greeter)
    with trio.move_on_after(1):
        await greeter.finish()
    assert await greeter.check_finished()


def test_an_actor_must_implement_every_method():
    class Silent(GreeterService):
        async def finish(self) -> None: ...

    with pytest.raises(TypeError, match="greet"):
        Silent()
