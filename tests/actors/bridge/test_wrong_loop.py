import asyncio
from contextlib import closing
from functools import partial

import aiohttp
import pytest
import trio

import actors

ADVICE = 'loop="asyncio"'


async def sleep():
    await asyncio.sleep(1)


async def pass_control():
    await asyncio.sleep(0)


async def await_future():
    with closing(asyncio.new_event_loop()) as loop:
        await loop.create_future()


async def wait_on_queue():
    await asyncio.Queue().get()


async def open_session():
    aiohttp.TCPConnector()


async def wrap_the_symptom():
    try:
        await sleep()
    except RuntimeError as error:
        raise ConnectionError("the driver could not connect") from error


class Mistaken(actors.Actor):
    def __init__(self, function=sleep):
        self.function = function

    async def run(self):
        await self.function()

    @actors.stream
    async def items(self):
        yield await self.function()

    @actors.batched()
    async def batch(self, items):
        await self.function()


@pytest.mark.parametrize(
    ("function", "original"),
    [
        (sleep, "RuntimeError: no running event loop"),
        (pass_control, "TypeError: trio.run received unrecognized yield message"),
        (await_future, "TypeError: trio.run received unrecognized yield message <Future"),
        (wait_on_queue, "AttributeError: 'NoneType' object"),
        (open_session, "RuntimeError: no running event loop"),
        (wrap_the_symptom, "ConnectionError: the driver could not connect"),
    ],
)
async def test_each_symptom_names_the_option(supervisor, function, original):
    with pytest.raises(RuntimeError, match=ADVICE) as caught:
        await (await supervisor.spawn(Mistaken, function)).run()
    cause, _, _ = caught.value.remote_traceback.rpartition("was the direct cause")
    assert original in cause and f"in {function.__name__}" in cause


async def test_streams_batches_and_tells_name_it_too(supervisor):
    actor = await supervisor.spawn(Mistaken, restart="temporary")
    with pytest.raises(RuntimeError, match=ADVICE):
        async with actor.items() as items:
            await anext(items)
    with pytest.raises(RuntimeError, match=ADVICE):
        await actor.batch(1)
    await actors.tell(actor.run)
    assert ADVICE in (await actors.wait_dead(actor)).message


async def test_a_constructor_names_it_and_keeps_the_cause(supervisor):
    class Early(actors.Actor):
        def __init__(self):
            asyncio.get_running_loop()

    with pytest.raises(actors.SpawnFailed, match=ADVICE) as caught:
        await supervisor.spawn(Early)
    assert str(caught.value.__cause__.__cause__) == "no running event loop"


async def test_an_error_that_only_follows_a_probe_for_asyncio_is_left_alone(supervisor):
    async def probe_then_fail():
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            {}["missing"]

    with pytest.raises(KeyError):
        await (await supervisor.spawn(Mistaken, probe_then_fail)).run()


@pytest.mark.parametrize("function", [trio.sleep_forever, trio.lowlevel.checkpoint, partial(trio.sleep, 1)])
async def test_trio_in_an_asyncio_actor_is_explained_and_harms_nothing(supervisor, function):
    class Reversed(Mistaken, loop="asyncio"):
        pass

    actor = await supervisor.spawn(Reversed, function)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="needs Trio"):
            await actor.run()
