import threading

import pytest
import trio

import actors
from runtime.worker.tasks._thread import TaskThread


@pytest.mark.parametrize("error", [None, KeyError("clean-up")])
async def test_a_cancelled_function_is_heard_only_if_it_fails(error):
    scope = trio.CancelScope()

    def function():
        trio.from_thread.run_sync(scope.cancel)
        try:
            while True:
                trio.from_thread.check_cancelled()
                threading.Event().wait(0.001)
        finally:
            if error is not None:
                raise error

    raised = None
    async with actors.open_background() as nursery:
        try:
            with scope:
                await TaskThread(nursery).run(function)
        except KeyError as caught:
            raised = caught
    assert raised is error
    assert scope.cancelled_caught == (error is None)


async def test_a_function_that_is_cancelled_before_its_thread_starts_never_runs(autojump_clock):
    ran = []
    async with actors.open_background() as nursery:
        thread = TaskThread(nursery)
        thread.scope.cancel()
        with trio.move_on_after(1):
            await thread.run(lambda: ran.append(True))
    assert (ran, trio.current_time()) == ([], 1)
