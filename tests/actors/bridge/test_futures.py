"""`actors.sync.submit`, with actors in this process."""

import concurrent.futures as cf
import gc
import queue
import threading
import weakref
from collections.abc import AsyncIterator

import pytest
import trio

import actors
from actors.sync import submit
from actors.testing import check_process_leaks

PATIENCE = 30
notes = queue.SimpleQueue()
gate = threading.Event()
is_at_gate = threading.Event()


class Log(actors.Actor, mailbox=4):
    def __init__(self):
        self.lines = []

    async def add(self, line, *, times: int = 1) -> int:
        self.lines += [line] * times
        return len(self.lines)

    async def read(self):
        return self.lines

    async def fail(self):
        raise TimeoutError("the handler's own")

    async def hang(self):
        try:
            notes.put("started")
            await trio.sleep_forever()
        finally:
            notes.put("cancelled")

    @actors.blocking
    def wait_at_gate(self):
        is_at_gate.set()
        gate.wait(PATIENCE)

    @actors.blocking
    def wait_for(self, other: "Log"):
        submit(other.hang).result()

    async def submit_on_the_loop(self):
        submit(actors.current(self).read)

    async def itself(self):
        return [actors.current(self)]

    @actors.stream
    async def follow(self) -> AsyncIterator[str]:
        yield ""


@pytest.fixture
def scope():
    gate.clear()
    is_at_gate.clear()
    with check_process_leaks(), actors.sync.open_supervisor() as opened:
        yield opened
        gate.set()
    assert notes.empty()


@pytest.fixture
def log(scope):
    return scope.spawn(Log)


def note():
    return notes.get(timeout=PATIENCE)


def test_results_and_errors(log):
    future = submit(log.add, "a", times=2)
    assert isinstance(future, cf.Future) and future.result(PATIENCE) == 2 and not future.cancel()
    assert submit(log.itself).result()[0].read() == ["a", "a"]
    with pytest.raises(TimeoutError, match="the handler's own"):
        submit(log.fail).result()
    assert isinstance(submit(log.add, "a", times="two").exception(), actors.EncodingError)


def test_what_cannot_be_submitted(log):
    with pytest.raises(TypeError, match="use cluster.submit"):
        submit(len, "abc")
    with pytest.raises(TypeError, match=r"pass future.result\(\)"):
        submit(log.add, submit(log.read))
    with pytest.raises(TypeError, match="is a stream"):
        submit(log.follow)
    with pytest.raises(RuntimeError, match="would block the loop"):
        log.submit_on_the_loop()


def test_a_timeout_leaves_the_call_running_and_cancelling_ends_it(log):
    future = submit(log.hang)
    assert note() == "started"
    for seconds in 0, 0.01, 0.08:
        with pytest.raises(TimeoutError):
            future.result(seconds)
    assert cf.wait([future], timeout=0).not_done == {future} and notes.empty()
    future.add_done_callback(lambda each: notes.put(each.cancelled()))
    with cf.ThreadPoolExecutor() as threads:
        waiting = threads.submit(cf.wait, [future], PATIENCE)
        assert future.cancel() and future.cancel()
        assert waiting.result().done == {future}
    assert {note(), note()} == {"cancelled", True}
    with pytest.raises(cf.CancelledError):
        future.result()
    assert log.add("a") == 1


def test_calls_keep_their_order_past_a_full_mailbox_and_need_no_thread_each(log):
    submit(log.wait_at_gate)
    assert is_at_gate.wait(PATIENCE)  # The blocking method's threads have started.
    threads = threading.active_count()
    futures = [submit(log.add, number) for number in range(1500)]
    assert threading.active_count() <= threads + 1
    for each in futures[100::7]:
        each.cancel()
    gate.set()
    actors.sync.tell(log.add, "told")
    submit(log.add, "last")
    kept = [number for number, each in enumerate(futures) if not each.cancelled()]
    assert log.read() == [*kept, "told", "last"]


def test_calls_keep_their_order_through_a_restart(log):
    running = submit(log.hang)
    futures = [submit(log.add, number) for number in range(50)]
    actors.sync.kill(log)
    assert isinstance(running.exception(PATIENCE), actors.ActorDied)
    assert [each.result(PATIENCE) for each in futures] == list(range(1, 51))
    assert [note(), note()] == ["started", "cancelled"]


def test_every_waiting_call_fails_when_the_actor_is_gone(scope):
    log = scope.spawn(Log, restart="temporary")
    futures = [submit(log.hang), *(submit(log.add, number) for number in range(50))]
    assert note() == "started"
    actors.sync.kill(log)
    assert {type(each.exception(PATIENCE)) for each in futures} == {actors.ActorDied}
    assert note() == "cancelled"


def test_arguments_are_copied_before_submit_returns(log):
    submit(log.wait_at_gate)
    value = []
    for number in range(20):
        value[:] = [number]
        submit(log.add, value)
    gate.set()
    assert log.read() == [[number] for number in range(20)]


def test_a_callback_may_block_call_and_fail(log, caplog):
    future = submit(log.wait_at_gate)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: notes.put((log.add("a"), submit(log.add, "b").result())))
    gate.set()
    assert note() == (1, 2)
    assert "ZeroDivisionError" in caplog.text


def test_a_blocking_method_that_waits_for_a_future_cancels_it_with_itself(scope, log):
    future = submit(log.wait_for, scope.spawn(Log))
    assert note() == "started"
    future.cancel()
    assert note() == "cancelled"
    assert log.add("a") == 1


def test_a_finished_future_is_not_kept(log):
    future = submit(log.read)
    future.result()
    log.read()
    kept = weakref.ref(future)
    del future
    gc.collect()
    assert kept() is None
