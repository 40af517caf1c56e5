"""Nodes that share a machine's GPUs."""

import os
from contextlib import ExitStack

import pytest

import actors
import runtime
from runtime.autoscaler.providers import INSTANCE_LABEL
from runtime.base import _hardware
from runtime.base._home import Home
from runtime.model._daemons import NodeSpec
from runtime.node._gpus import claim_gpus


class Trainer(actors.Actor):
    async def devices(self) -> str:
        return os.environ["CUDA_VISIBLE_DEVICES"]


@pytest.fixture
def claim(tmp_path):
    def claim(count, *, is_launched):
        labels = {INSTANCE_LABEL: "a"} if is_launched else {}
        spec = NodeSpec(
            home="", host="", ports=(), head_url="", token="", resources={"GPU": count}, labels=labels
        )
        return claim.nodes.enter_context(claim_gpus(Home(tmp_path), spec))

    with ExitStack() as claim.nodes:
        yield claim


def test_each_node_gets_devices_of_its_own_until_it_ends(claim, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,MIG-GPU-a/1/0,7")
    assert claim(2, is_launched=False) == ("4", "MIG-GPU-a/1/0")
    with pytest.raises(runtime.ConfigError, match="only 1 of this machine's 3 are free"):
        claim(2, is_launched=True)
    assert claim(3, is_launched=False) == ("7",)
    assert "only 1 of this machine's 3 are free" in caplog.text
    claim.nodes.close()
    assert claim(1, is_launched=True) == ("4",)


def test_gpus_that_are_only_declared_never_run_out(claim, monkeypatch):
    monkeypatch.setattr(_hardware, "_visible_devices", lambda: None)
    monkeypatch.setattr(_hardware, "_count_gpus", lambda: 0)
    assert [claim(2, is_launched=each) for each in (False, False, True)] == [
        ("0", "1"),
        ("0", "1"),
        ("2", "3"),
    ]


async def test_the_local_providers_nodes_and_the_heads_have_a_gpu_each(tmp_path, monkeypatch, no_leaks):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2")
    config = tmp_path / "cluster.toml"
    config.write_text('[provider]\ntype = "local"\n[node_types.gpu]\nresources = { GPU = 1 }\nmax = 2\n')
    async with runtime.open_cluster(config=config, resources={"GPU": 1}) as cluster:
        trainers = [await cluster.spawn(Trainer, resources={"GPU": 1}) for _ in range(3)]
        assert [await each.devices() for each in trainers] == ["0", "1", "2"]
