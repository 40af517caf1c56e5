from collections.abc import AsyncIterator
from concurrent.futures import Future

import pytest
import trio

import actors


async def test_remote_and_options_are_explained(probe):
    for name in "remote", "options":
        with pytest.raises(actors.UnknownMethod, match="call a method by its name"):
            getattr(probe, name)
    with pytest.raises(AttributeError, match=r"call ref.note\(...\) itself"):
        probe.note.remote(1)


def test_an_async_constructor_is_refused():
    with pytest.raises(TypeError, match="lifespan"):

        class Eager(actors.Actor):
            async def __init__(self):
                pass


class Stage(actors.Actor):
    async def typed(self, words: list[str]) -> None: ...
    async def untyped(self, words): ...

    @actors.stream
    async def words(self) -> AsyncIterator[str]:
        yield "a"


@pytest.mark.parametrize("method", ["typed", "untyped"])
async def test_a_result_that_is_still_to_come_is_refused_with_its_own_remedy(supervisor, method):
    stage = await supervisor.spawn(Stage)
    call = stage.typed([])
    for value, remedy in (Future(), r"result\(\)"), (call, "Await it"), ((each for each in "a"), "stream"):
        with pytest.raises(actors.EncodingError, match=remedy) as caught:
            await getattr(stage, method)(value)
        assert "pickle" not in str(caught.value)
    await call


async def test_a_stream_that_is_read_after_its_block_says_so(supervisor):
    stage = await supervisor.spawn(Stage)
    async with stage.words() as words:
        pass
    with pytest.raises(trio.ClosedResourceError, match="had ended.*async generator"):
        await anext(words)
