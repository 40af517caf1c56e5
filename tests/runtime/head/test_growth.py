"""Work that must not grow with the size of a cluster. These count steps, and time nothing."""

import subprocess
import sys
from functools import partial
from unittest.mock import patch

import trio

import runtime
from runtime.client.serving import _replicas
from runtime.head.membership._membership import Membership
from runtime.head.scheduling._capacity import Capacity
from runtime.head.scheduling._placement import Placement
from runtime.model._needs import Needs
from tests.runtime.client.serving.stage import gather, open_stage
from tests.runtime.scripted import Tally, scripted


def spy_on(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_spreading_looks_at_one_node_when_the_emptiest_has_room():
    placement = Placement()
    for number in range(100):
        placement.open_node(str(number), {"CPU": 2}, {})
    with spy_on(Capacity, "find_room") as looks:
        for number in range(200):
            placement.request(str(number), Needs({"CPU": 1}), None)
    assert [grant.node for grant in placement.grants.values()] == [str(n % 100) for n in range(200)]
    assert looks.call_count == 200


async def test_a_reply_to_a_full_deployment_looks_at_no_other_replica(autojump_clock):
    async with open_stage("abcdefgh", max_ongoing=1) as stage:
        handle = await stage.warm_handle()
        with spy_on(_replicas.Chooser, "choose") as choices:
            results = await gather(*[partial(handle.work, "", 0.01)] * 80)
        assert set(results) == set("abcdefgh")
        assert choices.call_count < 20


async def test_a_key_is_hashed_once(autojump_clock):
    async with open_stage("ab", max_ongoing=1) as stage:
        handle = runtime.with_key(await stage.warm_handle(), "key")
        with spy_on(_replicas, "owner_of") as hashes:
            assert len(set(await gather(*[partial(handle.work, "", 0.01)] * 10))) == 1
        assert hashes.call_count == 1


@scripted
async def test_news_of_one_node_wakes_nobody_who_waits_on_another(stage, cluster):
    for _ in range(2):
        await cluster.spawn(Tally)
    old = {node.id for node in (await cluster.status()).nodes}
    with spy_on(Membership, "_member") as looks:
        stage.simulated.add_node("c", 1)
        await trio.sleep(2)
    [new] = {node.id for node in (await cluster.status()).nodes} - old
    assert {call.args[1] for call in looks.call_args_list} == {new}


def test_the_descriptor_limit_is_raised():
    code = """
import resource
from runtime.base import _platform
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))
_platform.raise_descriptor_limit()
print(resource.getrlimit(resource.RLIMIT_NOFILE))
"""
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b"(1000, 1000)"
