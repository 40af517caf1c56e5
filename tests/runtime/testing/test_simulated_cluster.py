"""`runtime.testing`, as a user's tests use it."""

import asyncio
import logging
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import pytest
import trio
import trio.testing

import actors
import runtime
from runtime.testing import open_simulated_cluster

DAY = 86400


class Account(actors.Actor, keyed=True):
    state: list[float]

    async def add(self, number: float) -> list[float]:
        self.state.append(number)
        return self.state

    async def remind(self, seconds: float, times: int = 1) -> None:
        actors.set_timer("reminder", seconds, self._ring, seconds, times)

    async def _ring(self, seconds: float, times: int) -> None:
        self.state.append(trio.current_time())
        if times > 1:
            await self.remind(seconds, times - 1)

    @actors.readonly
    async def read(self) -> list[float]:
        return self.state


class Tally(actors.Actor):
    total = 0

    async def add(self) -> int:
        self.total += 1
        return self.total


class StepCounter(trio.abc.Instrument):
    steps = 0

    def before_task_step(self, task):
        self.steps += 1


async def states_of_nodes(cluster):
    return Counter(node.state for node in (await cluster.status()).nodes)


async def test_code_that_is_defined_in_the_test_runs_as_every_kind_of_work(simulated_cluster, autojump_clock):
    cluster, offset = simulated_cluster, 10

    @dataclass
    class Cart:
        items: list[str] = field(default_factory=list)

    def plain(number: int) -> int:
        time.sleep(0.02)
        return number + offset

    class Shop(actors.Actor, keyed=True):
        state: Cart

        @actors.blocking
        def buy(self, item: str) -> Cart:
            self.state.items.append(item)
            return self.state

    class Front(actors.Actor):
        @runtime.endpoint
        async def order(self, item: str) -> int:
            cluster = runtime.current_cluster()
            cart = await runtime.with_key(await cluster.lookup(Shop, "shops"), "ann").buy(item)
            return await cluster.run(plain, len(cart.items))

        @actors.blocking
        def ask(self, other: Tally) -> int:
            return runtime.sync.current_cluster().run(plain, actors.sync.ref(other).add())

        @actors.stream
        async def count(self) -> AsyncIterator[int]:
            async with runtime.connect() as cluster:
                yield len((await cluster.status()).nodes)

    with trio.fail_after(5):
        shops = await cluster.deploy(Shop, name="shops", replicas=2)
        front = await cluster.deploy(Front, route="/front", env=runtime.Env(pip=["not-installed"]))
        assert await runtime.with_key(shops, "ann").buy("tea") == Cart(["tea"])
        assert await front.order("jam") == 12
        assert await front.ask(await cluster.spawn(Tally)) == 11
        async with front.count() as counts:
            assert [each async for each in counts] == [2]
        async with runtime.current_cluster().map(lambda number: number * offset, range(3)) as results:
            assert [each async for each in results] == [0, 10, 20]


async def test_a_thread_takes_no_time_unless_it_waits_for_the_test(simulated_cluster, autojump_clock):
    class Legacy(actors.Actor, loop="asyncio"):
        async def work(self) -> None:
            await asyncio.sleep(100)
            await asyncio.to_thread(time.sleep, 0.05)

    with trio.fail_after(101):
        await (await simulated_cluster.spawn(Legacy)).work()
    released = threading.Event()
    with trio.fail_after(1):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(simulated_cluster.run, lambda: released.wait())
            await trio.sleep(0.2)
            released.set()


async def test_two_clusters_are_apart_and_both_rest(autojump_clock):
    async with open_simulated_cluster() as one, open_simulated_cluster() as other:
        tallies = [await cluster.spawn(Tally, name="tally") for cluster in (one, other)]
        await trio.sleep(DAY)
        assert [await tally.add() for tally in tallies] == [1, 1]


async def test_a_clock_that_the_test_moves_fires_a_timer(simulated_cluster, mock_clock):
    ann = runtime.with_key(await simulated_cluster.deploy(Account, replicas=2), "a")
    await ann.remind(DAY)
    for seconds, rang in (DAY - 1, []), (2, [pytest.approx(trio.current_time() + DAY + 1, abs=0.1)]):
        await trio.testing.wait_all_tasks_blocked()
        mock_clock.jump(seconds)
        await trio.testing.wait_all_tasks_blocked()
        assert await ann.read() == rang
    simulated_cluster.kill(await simulated_cluster.node_of(ann))


async def test_a_class_that_is_defined_again_is_a_new_version(simulated_cluster, autojump_clock):
    for number in 1, 2:

        class Model(actors.Actor):
            async def version(self, answer: int = number) -> int:
                return answer

        model = await simulated_cluster.deploy(Model)
        assert await model.version() == number


@pytest.mark.parametrize("replicas", [2, runtime.Autoscale(min=0, max=2, target=5)])
async def test_a_days_timer_fires_on_time_for_less_work_than_two_minutes(
    replicas, simulated_cluster, autojump_clock
):
    ann = runtime.with_key(await simulated_cluster.deploy(Account, replicas=replicas), "ann")
    counter = StepCounter()
    trio.lowlevel.add_instrument(counter)
    for _ in range(5):
        await trio.sleep(1)
    each_second, counter.steps = counter.steps / 5, 0

    began = trio.current_time()
    await ann.remind(DAY)
    await trio.sleep(DAY + 1)
    [rang] = await ann.read()
    assert 0 <= rang - began - DAY < 0.5
    assert counter.steps < 120 * each_second
    assert await states_of_nodes(simulated_cluster) == {"alive": 2}


async def test_a_quiet_cluster_scales_down_on_time_and_then_notices_a_fault(
    simulated_cluster, autojump_clock
):
    cluster = simulated_cluster
    tallies = await cluster.deploy(Tally, replicas=runtime.Autoscale(min=0, max=1, target=1, down_after=600))
    await tallies.add()
    for seconds, replicas in (595, 1), (10, 0):
        await trio.sleep(seconds)
        assert len((await cluster.status()).deployments[0].replicas) == replicas
    tally = await cluster.spawn(Tally, restart="permanent")
    await trio.sleep(DAY)
    assert await tally.add() == 1

    cluster.pause(await cluster.node_of(tally))
    await trio.sleep(12)
    assert await states_of_nodes(cluster) == {"alive": 1, "dead": 1}


@pytest.mark.parametrize("fault", ["kill", "pause", "partition"])
async def test_a_key_outlives_a_fault_of_its_node(fault, simulated_cluster, autojump_clock):
    cluster = simulated_cluster
    ann = runtime.with_key(await cluster.deploy(Account, replicas=2), "ann")
    await ann.add(1)
    node = await cluster.node_of(ann)
    assert getattr(cluster, fault)(node) == node
    await trio.sleep(15)
    assert await ann.add(2) == [1, 2]
    assert {node, await cluster.node_of(ann)} == set(cluster.nodes)
    assert (await states_of_nodes(cluster))["alive"] == 1

    {"kill": cluster.restart, "pause": cluster.resume, "partition": lambda _: cluster.heal()}[fault](node)
    await trio.sleep(10)
    assert (await states_of_nodes(cluster))["alive"] == 2


async def test_a_timer_outlives_the_whole_cluster(simulated_cluster, autojump_clock):
    cluster = simulated_cluster
    ann = runtime.with_key(await cluster.deploy(Account), "ann")
    await ann.remind(60)
    for machine in (machines := ["head", *cluster.nodes]):
        cluster.kill(machine)
    await trio.sleep(DAY)
    for machine in machines:
        cluster.restart(machine)
    await trio.sleep(20)
    [rang] = await ann.read()
    assert DAY < rang < DAY + 20


async def stormy_run(seed):
    story = []
    async with open_simulated_cluster(nodes=3, seed=seed) as cluster:
        accounts = await cluster.deploy(Account, replicas=3)

        async def add(key):
            for number in range(10):
                with suppress(actors.ActorError):
                    story.append((await runtime.with_key(accounts, key).add(number), trio.current_time()))
                story.append(await cluster.run(lambda: trio.from_thread.run_sync(trio.current_time)))
                await trio.sleep(0.5)

        async with cluster.random_faults(interval=0.5) as faults, trio.open_nursery() as nursery:
            for key in "ab":
                nursery.start_soon(add, key)
        assert faults
        return faults, story, (await cluster.status()).nodes[0].id


def run_of(seed):
    return repr(trio.run(stormy_run, seed, clock=trio.testing.MockClock(autojump_threshold=0)))


def test_a_seed_gives_the_same_run_in_any_process():
    program = f"from {__name__} import run_of; print(run_of(1))"
    variables = os.environ | {"PYTHONHASHSEED": "random"}
    elsewhere = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True).strip()
    assert run_of(2) != elsewhere == run_of(1)


@pytest.mark.parametrize("clock", [None, trio.testing.MockClock])
def test_any_clock_will_do_and_nothing_is_left_behind(clock, no_leaks):
    ended = []

    class Tidy(Tally):
        @asynccontextmanager
        async def lifespan(self):
            yield
            ended.append(True)

    async def main():
        async with actors.testing.check_leaks(), open_simulated_cluster() as cluster:
            assert await runtime.with_key(await cluster.deploy(Account), "ann").add(1) == [1]
            tidy = await cluster.deploy(Tidy)
            assert await cluster.run(abs, -await tidy.add()) == 1
        with pytest.raises(RuntimeError, match="no current cluster"):
            runtime.current_cluster()
        with pytest.raises(RuntimeError, match="has ended"):
            cluster.kill()

    def process_wide():
        run, root = trio._core._run, logging.getLogger()
        return run._r, run._ALLOW_DETERMINISTIC_SCHEDULING, root.handlers[:], root.level, threading.excepthook

    before = process_wide()
    trio.run(main, clock=clock and clock())
    assert ended == [True]
    assert process_wide() == before


async def test_an_error_leaves_the_block_as_it_is_whatever_faults_are_in_place(autojump_clock):
    with pytest.raises(ZeroDivisionError):
        async with open_simulated_cluster(nodes=3) as cluster:
            await cluster.spawn(Tally)
            assert {cluster.kill(), cluster.pause(), cluster.partition()} == set(cluster.nodes)
            with pytest.raises(ValueError, match="every node is already down"):
                cluster.kill()
            with pytest.raises(ValueError, match="node0, node1, node2, head, and not 'client'"):
                cluster.pause("client")
            raise ZeroDivisionError


def test_a_synchronous_test_gets_the_synchronous_form(simulated_cluster):
    tally = simulated_cluster.spawn(Tally)
    assert tally.add() == 1
    assert simulated_cluster.pause() in simulated_cluster.nodes
