import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import trio

from actors.testing._leaks import LeakError, check_leaks, check_process_leaks


async def test_a_clean_block_passes_at_once_and_restores_the_environment():
    environment = dict(os.environ)
    started = time.monotonic()
    async with check_leaks():
        await trio.run_process(["true"])
        await trio.to_thread.run_sync(int)
    assert time.monotonic() - started < 2
    assert os.environ == environment


async def test_a_leaked_task_is_named_and_the_mock_clock_stays_put(autojump_clock, nursery):
    nursery.start_soon(trio.sleep_forever, name="older")
    with trio.fail_after(10), pytest.raises(LeakError, match="task napper") as caught:
        async with check_leaks(patience=0.05):
            nursery.start_soon(trio.sleep, 1, name="napper")
    assert "older" not in str(caught.value)
    assert trio.current_time() == 0


async def test_tasks_may_be_nested_deeper_than_the_recursion_limit(nursery):
    async def nest(depth):
        if depth == 0:
            innermost.set()
            await release.wait()
            return
        async with trio.open_nursery() as inner:
            inner.start_soon(nest, depth - 1, name=f"level {depth - 1}")

    innermost, release = trio.Event(), trio.Event()
    try:
        with pytest.raises(LeakError, match="task level 0"):
            async with check_leaks(patience=0):
                nursery.start_soon(nest, sys.getrecursionlimit())
                await innermost.wait()
    finally:
        release.set()


async def test_what_is_on_its_way_out_is_waited_for(nursery):
    thread = threading.Timer(0.05, int)
    async with check_leaks():
        thread.start()
        nursery.start_soon(trio.run_process, ["sleep", "0.05"])
    assert not thread.is_alive()
    assert not nursery.child_tasks


async def test_an_error_in_the_block_is_not_masked(nursery):
    with pytest.raises(KeyError):
        async with check_leaks():
            nursery.start_soon(trio.sleep_forever)
            raise KeyError


def test_a_child_is_named_and_left_alive_even_with_no_environment():
    with pytest.raises(LeakError, match="process .*sleep 60"), check_process_leaks(patience=0.05):
        child = subprocess.Popen(["/bin/sleep", "60"], env={})
    with child:
        assert child.poll() is None
        child.kill()


def test_a_child_that_was_never_waited_for_is_a_leak():
    with pytest.raises(LeakError, match="never waited for"), check_process_leaks(patience=0):
        child = subprocess.Popen(["true"])
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    child.wait()


def test_a_daemon_is_found_by_nested_checks():
    with check_process_leaks():
        with pytest.raises(LeakError) as caught, check_process_leaks(patience=0.1):
            pid = int(subprocess.check_output("setsid sleep 60 >/dev/null 2>&1 & echo $!", shell=True))
        os.kill(pid, signal.SIGKILL)
    assert f"process {pid}:" in str(caught.value)


def test_a_process_that_someone_else_started_meanwhile_is_not_ours():
    script = "read line; (setsid sleep 60 >/dev/null 2>&1 & echo $!)"
    with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as stranger:
        with check_process_leaks(patience=0):
            pid = int(stranger.communicate(b"\n")[0])
        assert psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        os.kill(pid, signal.SIGKILL)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a descriptor's file")
def test_a_descriptor_is_named_even_if_it_reuses_a_number(tmp_path):
    older = os.open(os.devnull, os.O_RDONLY)
    with pytest.raises(LeakError, match="descriptor .*forgotten"), check_process_leaks(patience=0):
        os.close(older)
        fd = os.open(tmp_path / "forgotten", os.O_CREAT)
    os.close(fd)


def test_a_thread_is_named():
    release = threading.Event()
    thread = threading.Thread(target=release.wait, name="lingerer")
    with pytest.raises(LeakError, match="thread lingerer"), check_process_leaks(patience=0):
        thread.start()
    release.set()
    thread.join()
