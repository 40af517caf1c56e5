import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import trio
import trio.testing

from actors.testing._leaks import LeakError, check_leaks, check_process_leaks
from runtime.base._platform import process_start
from runtime.node.fork import _client as _fork_client
from runtime.node.fork import _process as _fork_process
from runtime.node.fork._client import open_fork_server

ENTRY = "tests.runtime.node.fork.fork_entry:run"
SLEEP = b"time.sleep(60)"
# Prints the pids of a child in the worker's group and of a daemon that left it.
START_HELPERS = b"""
child = subprocess.Popen(["sleep", "60"])
daemon = subprocess.check_output("setsid sleep 60 >/dev/null 2>&1 & echo $!", shell=True)
while os.getsid(int(daemon)) == os.getsid(0): time.sleep(0.001)
print(child.pid, int(daemon))
"""
HOLD_THE_GIL = b"""
import ctypes
def hog(): ctypes.PyDLL(None).sleep(60)
memory[0] = 1
while True: hog()
"""


@pytest.fixture(autouse=True)
def importable_entry(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[4]}{os.pathsep}{tmp_path}")


@contextlib.asynccontextmanager
async def open_checked(entry=ENTRY):
    with trio.fail_after(30):
        async with check_leaks(), open_fork_server(entry) as launcher:
            yield launcher


async def read_until(stream, ending):
    data = b""
    while ending not in data:
        chunk = await stream.receive_some()
        assert chunk, data
        data += chunk
    return data


async def read_pids(stream):
    return [int(pid) for pid in (await read_until(stream, b"\n")).split()]


async def run(launcher, code, **options):
    async with contextlib.aclosing(await launcher.launch(code, memory_size=0, **options)) as process:
        stdout = b"".join([chunk async for chunk in process.stdout])
        stderr = b"".join([chunk async for chunk in process.stderr])
        return await process.wait(), stdout.decode(), stderr.decode()


async def until(condition):
    with trio.fail_after(10):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.005)


def all_dead(*pids):
    return not any(process_start(pid) for pid in pids)


async def test_the_file_that_openmp_keeps_for_a_worker_is_removed():
    source = b"print(open(f'/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}', 'w').name, end='')"
    async with open_checked() as launcher:
        code, path, _ = await run(launcher, source)
    assert (code, path[:9], os.path.exists(path)) == (0, "/dev/shm/", False)


async def test_ways_to_end():
    async with open_checked() as launcher:
        assert await run(launcher, b"code = 7") == (7, "", "")
        assert await run(launcher, b"") == (0, "", "")
        assert await run(launcher, b"sys.exit(3)") == (3, "", "")
        assert await run(launcher, b"sys.exit('why')") == (1, "", "why\n")
        assert await run(launcher, b"os.kill(os.getpid(), signal.SIGTERM)") == (-signal.SIGTERM, "", "")
        assert await run(launcher, b"atexit.register(print, 'b', end=''); print('a')") == (0, "a\nb", "")
        finalizer = b"import weakref; weakref.finalize(sys, print, 'tidied')"
        assert await run(launcher, finalizer) == (0, "tidied\n", "")

        code, _, stderr = await run(launcher, b"raise KeyError('oops')")
        assert (code, stderr.splitlines()[-1]) == (1, "KeyError: 'oops'")
        crash = b"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
        code, _, stderr = await run(launcher, crash)
        assert code == -signal.SIGABRT
        assert "Fatal Python error" in stderr


async def test_the_child_starts_clean(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path.parent)
    checks = b"""
assert os.getsid(0) == os.getpgid(0) == os.getpid()
assert sys.stdin.read() == "" and sys.argv[1:] == []
assert "" not in sys.path and os.getcwd() not in sys.path
assert signal.getsignal(signal.SIGCHLD) == signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
assert signal.set_wakeup_fd(-1) == -1
assert not os.get_inheritable(fds[0])
paths = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd") if int(fd) not in (0, 1, 2, *fds)]
others = [os.readlink(path) for path in paths if os.path.lexists(path)]
assert others == [others[0]] * 2 and "(deleted)" in others[0], others  # the shared memory, and its mapping
os.write(fds[0], b"passed")
print("\\udc80")
"""
    async with open_checked() as launcher:
        sibling = await launcher.launch(SLEEP + b" # secret", memory_size=1)
        reader, writer = os.pipe()
        assert await run(launcher, checks, fds=[writer]) == (0, "\\udc80\n", "")
        assert os.read(reader, 100) == b"passed"
        os.close(reader)
        os.close(writer)

        seen = psutil.Process(sibling.pid)
        assert "secret" not in str((seen.cmdline(), seen.environ()))
        assert os.getsid(seen.ppid()) == seen.ppid()
        assert seen.parent().num_threads() == 1
        assert await run(launcher, b"#" * 1_000_000 + b"\ncode = 5") == (5, "", "")
        with pytest.raises(OSError, match="Bad file descriptor"):
            await launcher.launch(b"", memory_size=0, fds=[9999])


async def test_memory_stack_dump_and_kill_while_the_gil_is_held():
    async with open_checked() as launcher:
        process = await launcher.launch(b"while not memory[1]: pass" + HOLD_THE_GIL, memory_size=5000)
        assert process.memory == bytes(5000)
        process.memory[1] = 1
        await until(lambda: process.memory[0] and psutil.Process(process.pid).status() == "sleeping")
        process.dump_stack()
        await read_until(process.stderr, b"in hog")

        codes = []

        async def wait():
            codes.append(await process.wait())

        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(wait)
            await trio.testing.wait_all_tasks_blocked()
            process.kill()
        assert codes == [-9, -9, -9]
        assert process.memory[:3] == b"\1\1\0"
        assert not process.out_of_memory

        for _ in range(2):
            process.kill()
            process.dump_stack()
            await process.aclose()
        assert await process.wait() == -9


async def test_descendants_go_with_their_own_worker_only():
    async with open_checked() as launcher:
        doomed = await launcher.launch(START_HELPERS + SLEEP, memory_size=0)
        spared = await launcher.launch(START_HELPERS + SLEEP, memory_size=0)
        doomed_helpers, spared_helpers = await read_pids(doomed.stdout), await read_pids(spared.stdout)
        os.kill(doomed.pid, signal.SIGKILL)
        assert await doomed.wait() == -9
        assert not doomed.out_of_memory
        await until(lambda: all_dead(*doomed_helpers))
        assert all(process_start(pid) for pid in spared_helpers)
    assert all_dead(spared.pid, *spared_helpers)
    assert await spared.wait() == -9


async def test_each_kill_for_memory_explains_one_death(monkeypatch, tmp_path):
    counter = tmp_path / "oom_kills"
    counter.write_text("4")
    monkeypatch.setenv("FAKE_OOM_COUNTER", str(counter))
    async with open_checked() as launcher:
        ours, victim, later = [await launcher.launch(SLEEP, memory_size=0) for _ in range(3)]
        counter.write_text("5")
        ours.kill()
        await ours.wait()
        for process in (victim, later):
            os.kill(process.pid, signal.SIGKILL)
            await process.wait()
        assert [process.out_of_memory for process in (ours, victim, later)] == [False, True, False]


async def test_a_killed_server_takes_its_workers_and_is_replaced():
    async with open_checked() as launcher:
        code = b"print(subprocess.Popen(['sleep', '60']).pid)" + HOLD_THE_GIL
        process = await launcher.launch(code, memory_size=1)
        [helper] = await read_pids(process.stdout)
        psutil.Process(process.pid).parent().kill()
        assert await run(launcher, b"code = 2") == (2, "", "")
        await until(lambda: all_dead(process.pid, helper))
        assert await process.wait() == -9


@pytest.mark.parametrize("client_has_forked", [False, True])
async def test_a_killed_client_takes_everything(client_has_forked):
    client_code = f"""
import os, trio
from runtime.node.fork._client import open_fork_server
async def main():
    async with open_fork_server({ENTRY!r}) as launcher:
        process = await launcher.launch({START_HELPERS + HOLD_THE_GIL!r}, memory_size=1)
        while not process.memory[0]:
            await trio.sleep(0.005)
        if {client_has_forked} and os.fork() == 0:
            os.read(0, 1)
            os._exit(0)
        print(process.pid, (await process.stdout.receive_some()).decode(), end="", flush=True)
        await trio.sleep_forever()
trio.run(main)
"""
    async with check_leaks():
        client = await trio.lowlevel.open_process(
            [sys.executable, "-c", client_code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        async with client.stdio:
            pids = await read_pids(client.stdout)
            server = psutil.Process(pids[0]).ppid()
            client.kill()
            assert await client.wait() == -9
            await until(lambda: all_dead(server, *pids))


async def test_cancelling_a_launch_at_any_point_leaves_no_process():
    class CancelAfterSteps(trio.abc.Instrument):
        def __init__(self, scope, steps):
            self.scope, self.steps = scope, steps

        def after_task_step(self, task):
            self.steps -= 1
            if self.steps < 0:
                self.scope.cancel()

    async with open_checked() as launcher:
        keeper = await launcher.launch(SLEEP, memory_size=0)
        server = psutil.Process(keeper.pid).parent()
        for steps in range(1000):
            async with check_leaks():
                with trio.CancelScope() as scope:
                    instrument = CancelAfterSteps(scope, steps)
                    trio.lowlevel.add_instrument(instrument)
                    process = await launcher.launch(SLEEP + b"#" * 100_000, memory_size=8)
                trio.lowlevel.remove_instrument(instrument)
                if not scope.cancelled_caught:
                    await trio.aclose_forcefully(process)
                    assert all_dead(process.pid)
                    break
        assert 3 < steps < 999
        await until(lambda: [child.pid for child in server.children()] == [keeper.pid])


async def test_many_launches_at_once_and_a_cancelled_block():
    processes = []

    async def launch():
        processes.append(await launcher.launch(SLEEP, memory_size=8))

    with trio.CancelScope() as scope:
        async with open_checked() as launcher:
            async with trio.open_nursery() as nursery:
                for _ in range(20):
                    nursery.start_soon(launch)
            scope.cancel()
            await trio.sleep_forever()
    assert len({process.pid for process in processes}) == 20
    assert not any(psutil.pid_exists(process.pid) for process in processes)
    with pytest.raises(OSError, match="shut down"):
        await launch()


async def test_an_idle_process_pool_does_not_hold_up_a_workers_exit():
    code = b"""
import concurrent.futures, multiprocessing
sys.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
print(sys.pool.submit(abs, -1).result())
atexit.register(multiprocessing.active_children()[0].join)  # as multiprocessing's own exit handler does
"""
    async with open_checked() as launcher:
        assert (await run(launcher, code))[:2] == (0, "1\n")


async def test_a_frozen_server_cannot_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr(_fork_client, "_STOP_SECONDS", 0.1)
    monkeypatch.setattr(_fork_process, "_DEATH_SECONDS", 0.1)
    async with open_checked() as launcher:
        closed, left = [await launcher.launch(SLEEP, memory_size=0) for _ in range(2)]
        psutil.Process(left.pid).parent().suspend()
        await closed.aclose()
        assert await closed.wait() == -9
    assert all_dead(closed.pid, left.pid)


async def test_a_slow_import_delays_only_launches(tmp_path):
    (tmp_path / "slow_entry.py").write_text("import time; time.sleep(60)")
    started = time.monotonic()
    async with open_checked("slow_entry:run") as launcher:
        with pytest.raises(trio.TooSlowError), trio.fail_after(0.1):
            await launcher.launch(b"", memory_size=0)
    assert time.monotonic() - started < 4


async def test_a_server_that_cannot_start_says_why():
    async with open_checked("no_such_entry:run") as launcher:
        with pytest.raises(OSError, match="No module named 'no_such_entry'"):
            await launcher.launch(b"", memory_size=0)
    async with check_leaks():
        with pytest.raises(FileNotFoundError):
            async with open_fork_server(ENTRY, python="/no/such/python"):
                pass


WHO = b"print(os.getpid(), os.environ.get('WARMED_UP'), len(fds))"


def spares():
    found = []
    for each in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each.pid] if each.name() == "spare-worker" else []
    return found


async def make_spare(launcher):
    for _ in range(3):
        launcher.expect_another(0)
    await until(spares)
    [pid] = spares()
    return pid


async def test_launches_that_follow_each_other_leave_one_spare_for_the_next(monkeypatch):
    monkeypatch.setattr(_fork_client, "SPARE_SECONDS", 60)
    async with open_checked() as launcher:
        launcher.expect_another(0)
        assert (await run(launcher, WHO))[1].split()[1:] == ["None", "0"]
        spare = await make_spare(launcher)
        # A spare has no descriptors of the caller's.
        assert (await run(launcher, WHO, fds=[0]))[1].split()[1:] == ["None", "1"]
        assert await run(launcher, WHO + b"#" * 10**6) == (0, f"{spare} yes 0\n", "")
        assert spares() == []
        last = await make_spare(launcher)
    assert all_dead(last)


async def test_a_leak_check_counts_a_spare_only_once_it_is_used(monkeypatch):
    monkeypatch.setattr(_fork_client, "SPARE_SECONDS", 60)
    async with open_checked() as launcher:
        with pytest.raises(LeakError) as descriptors_only, check_process_leaks(patience=0):
            spare = await make_spare(launcher)
        assert f"process {spare}" not in str(descriptors_only.value)
        with pytest.raises(LeakError, match=f"process {spare}"), check_process_leaks(patience=0):
            await launcher.launch(SLEEP, memory_size=0)


async def test_a_spare_goes_when_launches_stop(monkeypatch):
    async with open_checked() as launcher:
        await run(launcher, b"")
        monkeypatch.setattr(_fork_client, "SPARE_SECONDS", 1)
        spare = await make_spare(launcher)
        await until(lambda: all_dead(spare))
        launcher.expect_another(0)
        assert (await run(launcher, WHO))[1].split()[1] == "None"


@pytest.mark.parametrize("victim", ["spare", "server"])
async def test_a_launch_does_without_a_spare_that_has_been_killed(monkeypatch, victim):
    monkeypatch.setattr(_fork_client, "SPARE_SECONDS", 60)
    async with open_checked() as launcher:
        spare = await make_spare(launcher)
        os.kill(spare, signal.SIGSTOP)  # It must not win a race with its server's death.
        os.kill(spare if victim == "spare" else psutil.Process(spare).ppid(), signal.SIGKILL)
        code, stdout, _ = await run(launcher, WHO)
        assert (code, stdout.split()[1]) == (0, "None")
