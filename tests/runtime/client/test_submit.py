"""Futures from a synchronous cluster, and `list_actors`."""

import concurrent.futures as cf
import math
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

import actors
import runtime
from actors.testing import check_process_leaks
from tests.clusters import is_alive
from tests.runtime.cast import Counter
from tests.runtime.client.submit_cast import Special, Trainer, sleep_after_noting_pid, sum_of_roots
from tests.runtime.ingress.support import until

PATIENCE = 60


@pytest.fixture
def script(shared_cluster, runtime_home, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    with check_process_leaks(), runtime.sync.connect() as opened:
        yield opened


def test_thousands_of_tasks_need_no_thread_each(script):
    threads = threading.active_count()
    numbers = {script.submit(math.isqrt, number**2): number for number in range(2000)}
    assert threading.active_count() < threads + 10
    assert all(each.result() == numbers[each] for each in cf.as_completed(numbers, PATIENCE))


def test_errors_and_options(script):
    failing, slow = script.submit(math.sqrt, -1), script.submit(time.sleep, 600)
    assert cf.wait([failing, slow], PATIENCE, cf.FIRST_EXCEPTION).done == {failing}
    assert isinstance(failing.exception(), ValueError) and slow.cancel()
    assert script.submit(partial(round, ndigits=1), 0.26, retries=1).result() == 0.3
    assert script.submit(sum_of_roots, [4, 9]).result() == 5
    with pytest.raises(runtime.Infeasible):
        script.submit(abs, 1, resources={"CPU": 1000}).result(PATIENCE)
    with pytest.raises(TypeError, match="retires"):
        script.submit(abs, 1, retires=1)


def test_a_keyword_that_could_be_the_functions_own_is_refused(script):
    def wait(timeout=None):
        return timeout

    with pytest.raises(TypeError, match=r"partial\(function, timeout=\.\.\.\)"):
        script.submit(wait, timeout=5)
    assert script.submit(partial(wait, timeout=5), timeout=PATIENCE).result() == 5
    assert script.submit(wait, 5, timeout=PATIENCE).result() == 5
    with pytest.raises(TypeError, match="both an option"):
        script.submit(script.spawn(Special).wait, timeout=5)


def test_the_mistakes_of_a_newcomer_name_their_remedies(script):
    with pytest.raises(TypeError, match=r'resources=\{"CPU"'):
        script.submit(abs, 1, num_cpus=1)
    with pytest.raises(TypeError, match="catch the error and run it again"):
        script.submit(abs, 1, retry_exceptions=True)
    with pytest.raises(actors.EncodingError, match="send what `with` gives"):
        script.run(len, script.share([1]))
    with pytest.raises(TypeError, match="open it first"):
        script.reserve([{"CPU": 1}])[0]
    for function in math.sqrt, Trainer, lambda: 1:
        with pytest.raises(actors.EncodingError, match="use it in a lambda"):
            script.run(callable, function)
        assert script.run(lambda function=function: callable(function))


def test_arguments_are_copied_before_submit_returns(script, tmp_path):
    env, array, futures = runtime.Env(working_dir=tmp_path), np.zeros(100_000), []
    for number in range(5):
        array[:] = number
        futures.append(script.submit(max, array, env=env))
    assert [each.result(PATIENCE) for each in futures] == list(range(5))


def test_cancelling_ends_a_task_that_is_running(script, tmp_path):
    future = script.submit(sleep_after_noting_pid, file := tmp_path / "pid")
    until(lambda: file.exists() and file.read_text())
    assert future.cancel()
    until(lambda: not is_alive(int(file.read_text())))


def test_calls_to_one_actor_keep_their_order(script):
    counter = script.spawn(Counter, restart="permanent")
    script.submit(counter.exit, 1)
    ways = [script.submit, actors.sync.submit, lambda method: script.submit(partial(method))] * 500
    futures = [submit(counter.add) for submit in ways]
    assert [each.result(PATIENCE) for each in futures] == list(range(1, 1501))


def test_closing_leaves_no_future_pending(script, tmp_path, caplog):
    counter, called = script.spawn(Counter), []
    futures = [script.submit(time.sleep, 600, resources={"left": 100}) for _ in range(3)]
    futures += [actors.sync.submit(counter.wait_for_ever, tmp_path / "flag") for _ in range(3)]
    for each in futures:
        each.add_done_callback(called.append)
    script.close()
    assert all(each.cancelled() for each in futures) and set(called) == set(futures)
    assert not cf.wait(futures, timeout=0).not_done
    assert "had not finished (6)" in caplog.text
    with pytest.raises(RuntimeError, match="has been closed"):
        script.submit(abs, 1)
    assert isinstance(actors.sync.submit(counter.add).exception(PATIENCE), actors.ActorError)


def test_list_actors(script):
    assert script.list_actors(Trainer) == []
    first, special, stopped = (
        script.spawn(Trainer, name="first"),
        script.spawn(Special),
        script.spawn(Trainer),
    )
    actors.sync.stop(stopped)
    script.spawn(Counter)
    with script.open_supervisor() as supervisor, script.open_pool(Trainer), runtime.sync.connect() as other:
        child = supervisor.spawn(Trainer)
        listed = other.list_actors(Trainer)
        assert listed == [first, special, child]
        assert [each.kind() for each in listed] == ["Trainer", "Special", "Trainer"]
        assert [each.extra() for each in other.list_actors(Special)] == [listed[1].extra()]
        assert len(script.list_actors(actors.Actor)) == 4
    with pytest.raises(TypeError, match="subclass of actors.Actor"):
        script.list_actors("Trainer")


SCRIPT_WITH_A_TRAINER = """
import actors, runtime

class Trainer(actors.Actor):
    pass

if __name__ == "__main__":
    with runtime.sync.connect() as cluster:
        own = cluster.spawn(Trainer)
        import train
        assert cluster.list_actors(Trainer) == cluster.list_actors(train.Trainer) == [own]
"""


def test_list_actors_tells_a_scripts_class_from_others_of_its_name(script, tmp_path):
    script.spawn(Trainer)
    (tmp_path / "train.py").write_text(SCRIPT_WITH_A_TRAINER)
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True, timeout=PATIENCE)
