"""`cluster.reserve` with real processes. tests/runtime/head/test_reservations.py has its logic."""

import asyncio
import os

import pytest

import actors
import runtime
from actors.testing import check_process_leaks
from tests.runtime.cast import Counter

ONE = {"CPU": 1}


class Device(actors.Actor):
    async def visible(self) -> tuple[str, str]:
        return visible()


def visible():
    return os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]


def add_in_a_gang():
    cluster = runtime.sync.current_cluster()
    with cluster.reserve([ONE] * 8) as slots:
        return cluster.spawn(Counter, 10, slot=slots[7]).add(1)


@pytest.fixture
def beside_the_cluster(shared_cluster, runtime_home, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    with check_process_leaks():
        yield


def test_from_synchronous_code_and_a_plain_task(beside_the_cluster):
    with runtime.sync.connect() as cluster:
        with (
            cluster.reserve([ONE] * 2, placement="separate") as slots,
            cluster.open_supervisor() as supervisor,
        ):
            assert supervisor.spawn(Counter, 1, slot=slots[0]).add(1) == 2
            assert cluster.run(abs, -1, slot=slots[1]) == 1
        with pytest.raises(runtime.Infeasible), cluster.reserve([ONE] * 9):
            pass
        assert cluster.run(add_in_a_gang) == 11
        assert cluster.status().reservations == []


def test_a_task_that_would_wait_for_its_own_slot_is_refused(beside_the_cluster):
    with runtime.sync.connect() as cluster, cluster.reserve([ONE] * 2) as slots:
        for start in (
            lambda c, slot: c.run(abs, -1, slot=slot),
            lambda c, slot: c.spawn(Counter, slot=slot).add(1),
        ):

            def nested(slot, start=start):
                return start(runtime.sync.current_cluster(), slot)

            with pytest.raises(actors.RemoteError, match="SpawnFailed: .* would wait for it for ever"):
                cluster.run(nested, slots[0], slot=slots[0])
            assert cluster.run(nested, slots[1], slot=slots[0]) == 1


def test_from_asyncio(beside_the_cluster):
    async def main():
        async with runtime.connect() as cluster:
            async with cluster.reserve([ONE] * 5) as slots:
                assert await (await cluster.spawn(Counter, 1, slot=slots[0])).add(1) == 2
                with pytest.raises(TimeoutError):
                    async with asyncio.timeout(0.3), cluster.reserve([ONE] * 5):
                        pass
            return (await cluster.status()).reservations

    assert asyncio.run(main()) == []


async def test_work_sees_the_gpus_and_threads_of_its_slot(no_leaks, monkeypatch):
    for name in "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    async with (
        runtime.open_cluster(cpus=3, resources={"GPU": 3}) as cluster,
        cluster.reserve([{"GPU": 1}, {"CPU": 3, "GPU": 2}]) as slots,
    ):
        device = await cluster.spawn(Device, slot=slots[1], restart="permanent")
        assert await device.visible() == ("0,1", "3")
        await actors.kill(device)
        assert await device.visible() == ("0,1", "3")
        assert await cluster.run(visible, slot=slots[0]) == ("2", "1")
