import os

import actors
import runtime
from runtime.model._needs import Grant
from runtime.worker._setup import share_variables
from tests.clusters import open_rig

AT_IMPORT = dict(os.environ)


class Reporter(actors.Actor):
    async def saw(self, name: str) -> str | None:
        return AT_IMPORT.get(name)


async def test_workers_import_user_code_with_their_gpus_and_threads_set(monkeypatch, no_leaks):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,GPU-abc,2")
    monkeypatch.setenv("MKL_NUM_THREADS", "9")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    async with runtime.open_cluster(cpus=4, labels={"zone": "a"}) as cluster:
        half, other_half, whole, none = [
            await cluster.spawn(Reporter, resources=resources, labels={"zone": "a"})
            for resources in ({"GPU": 0.5}, {"GPU": 0.5, "CPU": 0.5}, {"GPU": 2, "CPU": 2.5}, {})
        ]
        everyone = half, other_half, whole, none
        assert [await each.saw("CUDA_VISIBLE_DEVICES") for each in everyone] == ["7", "7", "GPU-abc,2", ""]
        assert [await each.saw("OMP_NUM_THREADS") for each in everyone] == ["1", "1", "2", "1"]
        assert await whole.saw("MKL_NUM_THREADS") == "9"


async def test_labels_decide_placement(tmp_path, no_leaks):
    async with open_rig(tmp_path) as rig:
        pids = {zone: (await rig.add_node({"CPU": 1}, {"zone": zone})).pid for zone in "ab"}
        async with rig.connect() as cluster:
            nodes = {node.id: node.pid for node in (await cluster.status()).nodes}
            for zone in "bba":
                reporter = await cluster.spawn(Reporter, labels={"zone": zone})
                assert nodes[(await actors.info(reporter)).node] == pids[zone]


def test_a_choice_of_openmp_threads_is_followed_and_no_gpus_means_no_variable():
    variables = share_variables(Grant("node", cpus=2), (), {"OMP_NUM_THREADS": "6"})
    assert variables["OPENBLAS_NUM_THREADS"] == "6"
    assert not variables.keys() & {"OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"}
