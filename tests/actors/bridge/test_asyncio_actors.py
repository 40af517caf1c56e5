"""What is particular to `loop="asyncio"`. The tests under semantics/ run on such actors too."""

import asyncio
import contextvars
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import anyio
import pytest
import trio
from aiohttp import web

import actors
from actors._local.inspection import take_snapshot
from actors.wire import ActorHost, current_actor_host, use_actor_host
from tests.actors.probe import Probe

_variable = contextvars.ContextVar("variable", default="unset")


class Runs(actors.Actor, loop="asyncio", grace=2):
    """Runs the test's own functions, which an in-process constructor gets as they are."""

    def __init__(self, function=None, around=None):
        self.function, self.around = function, around
        self.first_loop = asyncio.get_running_loop()

    @asynccontextmanager
    async def lifespan(self):
        async with asynccontextmanager(self.around or nothing)(self):
            yield

    async def run(self):
        return await self.function(self)

    async def ping(self):
        return "pong"

    @actors.stream
    async def items(self):
        async for item in self.function(self):
            yield item

    @actors.stream
    @actors.blocking
    def letters(self):
        yield from "abc"


async def nothing(self):
    yield


def forever():
    return asyncio.Event().wait()


async def test_everything_runs_on_one_loop_that_libraries_recognize(supervisor, clock):
    async def around(self):
        self.second_loop = asyncio.get_running_loop()
        _variable.set("by the lifespan")
        yield

    async def function(self):
        await anyio.sleep(100)
        return self.first_loop is self.second_loop is asyncio.get_running_loop(), _variable.get()

    assert await (await supervisor.spawn(Runs, function, around)).run() == (True, "by the lifespan")
    assert trio.current_time() == pytest.approx(100)


async def test_aiohttp_serves_and_fetches(no_leaks):
    arrived, left = trio.Event(), trio.Event()

    async def answer(request):
        if request.path != "/slow":
            return web.Response(text=request.path)
        try:
            arrived.set()
            await forever()
        finally:
            left.set()

    class Fetcher(actors.Actor, loop="asyncio"):
        def __init__(self):
            self.session = aiohttp.ClientSession()

        @asynccontextmanager
        async def lifespan(self):
            server = web.ServerRunner(web.Server(answer, handler_cancellation=True))
            await server.setup()
            await web.TCPSite(server, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{server.addresses[0][1]}"
            async with self.session:
                yield
            await server.cleanup()

        async def get(self, path: str) -> str:
            async with self.session.get(self.url + path) as reply:
                return await reply.text()

    async with actors.open_supervisor() as supervisor:
        fetcher = await supervisor.spawn(Fetcher)
        assert await fetcher.get("/hello") == "/hello"
        async with actors.open_background() as nursery:
            nursery.start_soon(fetcher.get, "/slow")
            await arrived.wait()
        await left.wait()
        assert await fetcher.get("/again") == "/again"


async def test_threads_and_subprocesses(supervisor):
    async def function(self):
        process = await asyncio.create_subprocess_exec("echo", "hi", stdout=asyncio.subprocess.PIPE)
        async with self.letters() as letters:
            first = await anext(letters)
        await asyncio.to_thread(actors.exit)
        return (await process.communicate())[0], first

    actor = await supervisor.spawn(Runs, function, restart="temporary")
    assert await actor.run() == (b"hi\n", "a")
    assert await actors.wait_dead(actor) == actors.Stopped("itself")


async def test_a_timeout_cancels_the_call_and_the_actor_goes_on(supervisor, probe, clock):
    async def function(self):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(5):
                await probe.wait_for("never")
        await asyncio.gather(*(probe.note(number) for number in range(50)))

    await (await supervisor.spawn(Runs, function)).run()
    assert await probe.notes() == list(range(50))


@pytest.mark.parametrize(
    "wait",
    [
        asyncio.gather,
        asyncio.create_task,
        asyncio.shield,
        lambda call: asyncio.wait_for(call, 60),
        lambda call: asyncio.gather(asyncio.wait_for(call, 60)),
    ],
    ids=["gather", "task", "shield", "wait_for", "nested"],
)
async def test_a_cycle_is_seen_through_asyncios_tasks(supervisor, clock, wait):
    async def function(self):
        with pytest.raises(actors.CallCycle, match="Runs.run -> Runs.ping"):
            await wait(actors.current(self).ping())

    await (await supervisor.spawn(Runs, function)).run()


async def test_a_task_that_nobody_waits_for_makes_no_cycle(supervisor, probe, clock):
    async def function(self):
        async def later():
            await probe.note(await actors.current(self).ping())

        self.task = asyncio.create_task(later())
        self.task.add_done_callback(lambda _: None)
        await asyncio.sleep(1)

    await (await supervisor.spawn(Runs, function)).run()
    await probe.wait_for("pong")


async def test_a_failure_in_the_lifespans_group_ends_handlers_before_the_clean_up(supervisor, begin, clock):
    log = []

    async def fail():
        await asyncio.sleep(1)
        raise KeyError("lost")

    async def around(self):
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
            try:
                yield
            finally:
                log.append("lifespan")

    async def function(self):
        try:
            await forever()
        finally:
            await asyncio.sleep(0.5)
            log.append("handler")

    actor = await supervisor.spawn(Runs, function, around, restart="temporary")
    with pytest.raises(actors.ActorDied, match="crashed with KeyError"):
        await actor.run()
    await actors.wait_dead(actor)
    assert log == ["handler", "lifespan"]


async def test_a_supervisor_in_the_lifespan_escalates_and_takes_its_children_along(supervisor, clock):
    async def around(self):
        async with actors.open_supervisor(max_restarts=0) as children:
            self.children = [await children.spawn(Probe), await children.spawn(Runs)]
            assert [child.ref for child in children.children()] == self.children
            yield

    async def function(self):
        assert await self.children[1].ping() == "pong"
        return self.children

    parent = await supervisor.spawn(Runs, function, around, restart="temporary")
    first, second = await parent.run()
    await actors.kill(first)
    assert (await actors.wait_dead(parent)).type_name == "TooManyRestarts"
    with pytest.raises(actors.ActorDied):
        await second.ping()


@pytest.mark.parametrize("end", [actors.stop, actors.kill])
async def test_no_task_outlives_the_actor_even_if_it_ignores_one_cancellation(no_leaks, clock, end):
    tasks = []

    async def stubborn():
        with suppress(asyncio.CancelledError):
            await forever()
        await forever()

    async def function(self):
        tasks.append(asyncio.create_task(stubborn()))

    async with actors.open_supervisor() as supervisor:
        actor = await supervisor.spawn(Runs, function, restart="temporary")
        await actor.run()
        await end(actor)
    assert tasks[0].cancelled() and tasks[0].get_loop().is_closed()
    assert trio.current_time() == 2


async def test_a_handler_that_ignores_cancellation_stalls(clock):
    async def ignore_cancellation(self):
        with suppress(asyncio.CancelledError):
            await forever()
        await forever()

    stalls = []
    with use_actor_host(ActorHost(on_stall=stalls.append)):
        async with actors.open_supervisor() as supervisor:
            actor = await supervisor.spawn(Runs, ignore_cancellation)
            with trio.move_on_after(1):
                await actor.run()
            await trio.sleep(31)
            assert "in ignore_cancellation" in stalls[0].stack


async def test_inspection_shows_where_a_handler_waits_or_blocks(supervisor, begin, clock):
    async def wait_then_block(self):
        await asyncio.sleep(1)
        [call] = take_snapshot(actor_host, interrupted=sys._getframe()).actors[0].calls
        return call.blocks_loop

    actor_host = current_actor_host()
    running = await begin((await supervisor.spawn(Runs, wait_then_block)).run)
    [call] = take_snapshot(actor_host).actors[0].calls
    assert [frame.function for frame in call.stack] == ["run", "wait_then_block"]
    assert await running.result() is True


async def test_errors_of_stray_tasks_are_counted(supervisor, clock, caplog):
    async def function(self):
        async def fail():
            raise KeyError("stray")

        asyncio.create_task(fail())  # noqa: RUF006
        await asyncio.sleep(1)

    await (await supervisor.spawn(Runs, function)).run()
    assert actors.count_unclaimed_errors() == 1
    assert "KeyError: 'stray'" in caplog.text


async def test_a_cancellation_of_asyncios_own_fails_only_the_call(supervisor, clock):
    async def function(self):
        task = asyncio.create_task(forever())
        task.cancel()
        await task

    actor = await supervisor.spawn(Runs, function)
    with pytest.raises(RuntimeError, match="asyncio cancelled it"):
        await actor.run()
    assert (await actors.info(actor)).incarnation == 1


async def test_exit_in_a_callback_crashes_the_actor(supervisor, clock):
    async def function(self):
        asyncio.get_running_loop().call_later(1, sys.exit)

    actor = await supervisor.spawn(Runs, function, restart="temporary")
    await actor.run()
    assert (await actors.wait_dead(actor)).type_name == "SystemExit"


async def test_a_busy_task_does_not_starve_trio(supervisor):
    async def spin(self):
        while True:  # noqa: ASYNC110
            await asyncio.sleep(0)

    actor = await supervisor.spawn(Runs, spin)
    with trio.move_on_after(0.01):
        await actor.run()
    assert await actor.ping() == "pong"


async def test_a_generators_timeout_waits_for_its_turn(supervisor, clock):
    class Patient(actors.Actor, loop="asyncio"):
        @actors.stream
        async def items(self):
            try:
                async with asyncio.timeout(1):
                    while True:
                        yield "item"
            except TimeoutError:
                yield "late"

    async with (await supervisor.spawn(Patient)).items() as items:
        await trio.sleep(5)
        assert [item async for item in items][-2:] == ["item", "late"]


async def test_a_stream_is_relayed_and_left(supervisor, probe, clock):
    class Source(actors.Actor):
        @actors.stream
        async def numbers(self):
            try:
                for number in range(1000):
                    yield number
            finally:
                ended.set()

    async def relay(self):
        async with source.numbers() as numbers:
            async for number in numbers:
                yield -number

    ended, source = trio.Event(), await supervisor.spawn(Source)
    async with (await supervisor.spawn(Runs, relay)).items() as items:
        assert [await anext(items) for _ in range(3)] == [0, -1, -2]
    await ended.wait()


async def test_synchronous_verbs_refuse_to_block_the_loop(supervisor, probe):
    async def function(self):
        actors.sync.info(probe)

    with pytest.raises(RuntimeError, match="would block the loop"):
        await (await supervisor.spawn(Runs, function)).run()


async def test_a_task_factory_of_the_users_disturbs_no_handler(supervisor, clock):
    def without_context(loop, coroutine):
        return asyncio.Task(coroutine, loop=loop)

    async def around(self):
        asyncio.get_running_loop().set_task_factory(getattr(asyncio, "eager_task_factory", without_context))
        yield

    async def function(self):
        yield 1

    actor = await supervisor.spawn(Runs, function, around)
    with trio.fail_after(5):
        async with actor.items() as items:
            assert [item async for item in items] == [1]
