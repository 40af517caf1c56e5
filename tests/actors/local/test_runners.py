"""One task runs call after call. No call may notice that, and an idle actor must not pay for it."""

import contextvars
import gc
import signal
import weakref

import pytest
import trio
import trio.testing

import actors
from actors._local.inspection import descendants
from actors._local.runners import Runner, is_idle_runner

colour = contextvars.ContextVar("colour", default="none")


class Subject(actors.Actor):
    async def paint(self, new: str) -> str:
        old = colour.get()
        colour.set(new)
        return old

    async def nap(self, seconds: float) -> float:
        await trio.sleep(seconds)
        return seconds

    async def leave_a_scope_open(self) -> None:
        self.scope = trio.move_on_after(1).__enter__()

    async def fail_while_cancelled(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            try:
                await trio.sleep_forever()
            finally:
                raise ValueError("in the clean-up")

    async def make(self) -> set[int]:
        self.made = weakref.ref(made := {1})
        return made

    async def still_holds(self) -> bool:
        gc.collect(0)
        return self.made() is not None


@pytest.fixture
async def subject(autojump_clock):
    async with actors.open_supervisor() as supervisor:
        subject = await supervisor.spawn(Subject)
        await subject.nap(0)
        yield subject


async def test_a_call_does_not_see_the_variables_of_the_one_before(subject):
    assert [await subject.paint(each) for each in ("red", "green")] == ["none", "none"]


async def test_a_cancellation_does_not_reach_the_next_call(subject):
    with trio.move_on_after(1):
        await subject.nap(5)
    assert await subject.nap(5) == 5


async def test_a_scope_that_is_left_open_fails_its_own_call_and_not_the_next(subject):
    with pytest.raises(RuntimeError, match="Cancel scope stack corrupted"):
        await subject.leave_a_scope_open()
    assert await subject.nap(5) == 5


async def test_an_error_beside_a_cancellation_is_logged_and_the_actor_goes_on(subject, caplog):
    with trio.move_on_after(1):
        await subject.fail_while_cancelled()
    assert await subject.nap(1) == 1
    assert "in the clean-up" in caplog.text
    assert (await actors.info(subject)).incarnation == 1


async def test_a_waiting_task_keeps_no_result_alive(subject):
    await subject.make()
    assert not await subject.still_holds()


async def test_only_a_few_actors_keep_a_task_however_many_were_called(autojump_clock):
    async with actors.open_supervisor() as supervisor:
        subjects = [await supervisor.spawn(Subject) for _ in range(100)]
        for _ in range(2):
            assert [await each.nap(0) for each in subjects] == [0] * 100
        await trio.testing.wait_all_tasks_blocked()
        assert 0 < sum(map(is_idle_runner, descendants(trio.lowlevel.current_task()))) <= 32


def test_ctrl_c_while_a_waiting_task_is_woken_does_not_lose_it(monkeypatch):
    def wake_after_ctrl_c(runner):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGINT)
        runner.wake()

    async def main():
        with pytest.raises(KeyboardInterrupt):
            async with actors.open_supervisor() as supervisor:
                subject = await supervisor.spawn(Subject)
                await subject.nap(0)
                monkeypatch.setattr(Runner, "wake", wake_after_ctrl_c)
                await subject.nap(1)
        assert trio.current_time() < 1

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    finally:
        signal.signal(signal.SIGINT, before)
