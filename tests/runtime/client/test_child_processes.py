"""Refs, handles and the cluster in the children of scripts and workers."""

import asyncio
import multiprocessing
import os
import pickle
import subprocess
import sys
import warnings
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest
import trio

import actors
import runtime

# Every program that uses a cluster has threads, and Python warns when such a program forks.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class Echo(actors.Actor, concurrency=8):
    def __init__(self):
        self.notes = []

    async def echo(self, text: str) -> str:
        return text

    async def note(self, text: str) -> None:
        self.notes.append(text)

    async def read(self) -> list[str]:
        return self.notes

    async def count_of(self, other) -> list[int]:
        async with other.count(2) as numbers:
            return [number async for number in numbers]

    async def fail(self) -> None:
        raise KeyError("missing")

    @actors.stream
    async def count(self, limit: int) -> AsyncIterator[int]:
        for number in range(limit):
            yield number


class Forker(actors.Actor):
    @actors.blocking
    def on_thread(self, ref: Echo) -> int:
        return in_child(echo_many, actors.sync.ref(ref))

    async def on_loop(self, ref: Echo) -> int:
        return in_child(trio.run, use_every_verb, ref)


def in_child(function, *args, meanwhile=lambda: None):
    """Return the exit code of a forked child."""
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    with warnings.catch_warnings(action="ignore"):
        child.start()
    try:
        meanwhile()
        child.join(30)
        return child.exitcode
    finally:
        child.kill()
        child.join()
        child.close()


def echo_many(ref):
    for text in [f"{os.getpid()} {number}" for number in range(30)] + [str(os.getpid()) * 500_000]:
        assert ref.echo(text) == text


def echo_in_parent_and_child(ref):
    ref = actors.sync.ref(ref)
    echo_many(ref)
    return in_child(echo_many, ref, meanwhile=lambda: echo_many(ref))


async def use_every_verb(ref):
    assert await ref.echo("a") == "a"
    await actors.tell(ref.note, "told")
    async with ref.count(3) as numbers:
        assert [number async for number in numbers] == [0, 1, 2]
    assert (await actors.info(ref)).pid != os.getpid()
    with pytest.raises(KeyError):
        await ref.fail()


def use_on_another_trio_run(ref):
    async def main():
        await use_every_verb(ref)
        with trio.move_on_after(0.05) as waiting:
            await actors.wait_dead(ref)
        return waiting.cancelled_caught

    return trio.run(main)


@pytest.fixture
def script(shared_cluster, no_leaks):
    with runtime.sync.connect(shared_cluster.url, token=shared_cluster.token) as cluster:
        yield cluster


def test_parent_and_child_each_get_their_own_answers(script):
    ref = script.spawn(Echo)
    with script.open_pool(Echo) as handle:
        for each in ref, handle:
            assert echo_in_parent_and_child(each) == 0
            assert script.run(echo_in_parent_and_child, each) == 0


def test_an_actor_forks_from_its_thread_and_from_its_loop(script):
    ref, forker = script.spawn(Echo), script.spawn(Forker)
    assert (forker.on_thread(ref), forker.on_loop(ref)) == (0, 0)
    assert ref.read() == ["told"]


async def test_the_child_of_a_trio_program_runs_a_loop_of_its_own(cluster):
    ref = await cluster.spawn(Echo)

    def child():
        trio.run(use_every_verb, ref)
        asyncio.run(use_every_verb(ref))
        with pytest.raises(RuntimeError, match="current_cluster"):
            trio.run(cluster.status)
        assert runtime.sync.current_cluster().status().nodes

    assert in_child(child) == 0
    assert await ref.read() == ["told"] * 2
    assert await cluster.run(use_on_another_trio_run, ref)


def test_a_child_uses_the_cluster_and_leaves_the_parents_blocks_alone(script):
    ref = script.spawn(Echo)
    with actors.sync.open_supervisor() as supervisor, ref.count(100) as numbers:
        local = supervisor.spawn(Echo)
        ports = {each.laddr.port for each in psutil.Process().net_connections()}

        def child():
            ours = {each.laddr.port for each in psutil.Process().net_connections()}
            assert ports
            assert not ours & ports
            assert script.run(abs, -1) == script.submit(abs, -1).result() == 1
            assert local.echo(ref.echo("a")) == "a"
            for use in lambda: supervisor.children(), lambda: next(numbers):
                with pytest.raises(RuntimeError, match="belongs to the parent"):
                    use()
            with actors.sync.open_supervisor() as own:
                assert own.spawn(Echo).count_of(ref) == [0, 1]
            script.close()
            for _ in range(50):
                actors.sync.tell(ref.note, "before the exit")

        assert in_child(child) == 0
        assert list(numbers) == list(range(100))
    assert ref.read() == ["before the exit"] * 50


def test_an_actor_that_no_other_process_can_reach_says_so():
    with actors.sync.open_supervisor() as supervisor:
        ref = supervisor.spawn(Echo)

        def child():
            with pytest.raises(actors.ActorUnreachable, match="cluster.spawn"):
                ref.echo("a")

        assert in_child(child) == 0
        with pytest.raises(TypeError, match="cluster.spawn"):
            pickle.dumps(ref)


SPAWNING = """
import multiprocessing, sys, runtime
from concurrent.futures import ProcessPoolExecutor
from tests.runtime.client.test_child_processes import Echo

with runtime.sync.connect(sys.argv[1], token=input()) as cluster, cluster.open_pool(Echo) as handle:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for ref in cluster.spawn(Echo), handle:
            print(*pool.map(ref.echo, "ab"), isinstance(pool.submit(ref.fail).exception(), KeyError))
"""


def test_refs_and_handles_pickle_for_a_spawned_child(shared_cluster):
    # In a process of its own, because `spawn` leaves a resource tracker running.
    command = [sys.executable, "-c", SPAWNING, shared_cluster.url]
    done = subprocess.run(command, input=shared_cluster.token, capture_output=True, text=True, timeout=100)
    assert (done.stdout, done.stderr) == ("a b True\n" * 2, "")


def test_a_pickle_gives_another_program_no_token(script, shared_cluster):
    ref = script.spawn(Echo)
    pickled = pickle.dumps(ref)
    assert shared_cluster.token.encode() not in pickled
    assert (pickle.loads(pickled), pickle.loads(pickled).echo("a")) == (ref, "a")
    assert ref.count_of(pickle.loads(pickled)) == [0, 1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(ref.echo, "b").result() == "b"
    stranger = "import pickle, sys; pickle.load(sys.stdin.buffer).echo('a')"
    done = subprocess.run([sys.executable, "-c", stranger], input=pickled, capture_output=True, timeout=100)
    assert b"Unauthorized" in done.stderr
    assert b"connect to its cluster" in done.stderr


def test_a_child_passes_on_a_ref_to_an_actor_inside_its_parent(script):
    def pass_on(remote, local):
        assert remote.count_of(local) == [0, 1]

    with actors.sync.open_supervisor() as supervisor:
        refs = script.spawn(Echo), supervisor.spawn(Echo)
        pass_on(*refs)
        assert in_child(pass_on, *refs) == 0
