"""The script that fills the cluster."""

import math
from contextlib import suppress
from functools import partial

import trio
from casualties import Casualty
from front import Front
from records import RECORDS
from shop import Counter, Holder, Item, Prices, Size

import actors
import runtime

ENDS = "crashed", "killed", "stopped", "exited", "stalled", "out-of-memory", "node-lost"


async def end_actors(cluster):
    """The last of them is lost with its node, when the cluster is stopped."""
    refs = {name: await cluster.spawn(Casualty, name=name, detached=True) for name in ENDS}
    await actors.tell(refs["crashed"].crash)
    await actors.kill(refs["killed"])
    await actors.stop(refs["stopped"])
    await actors.tell(refs["exited"].exit_process)
    await actors.tell(refs["out-of-memory"].fill_memory)
    with trio.move_on_after(2), suppress(actors.ActorDied):
        await refs["stalled"].block()
    for name in ENDS[:-1]:
        await actors.wait_dead(refs[name])
    return refs


async def main():
    async with runtime.connect() as cluster:
        ended = await end_actors(cluster)
        await cluster.run(math.factorial, 5)
        prices = await cluster.deploy(
            partial(Prices, currency="EUR"),
            [Item("bolt", 2), Item("beam", 90, Size.LARGE)],
            name="prices",
            route="/prices",
            bearer_token="open-sesame",
            request_timeout=45,
            version="1.2",
            max_unavailable=1,
            replicas=runtime.Autoscale(1, 2, 50, down_after=60),
            max_ongoing=16,
            resources={"CPU": 0.5},
            labels={"zone": "a"},
            placement="pack",
            env=runtime.Env(
                pip=["pinned_wheel-1.0-py3-none-any.whl"],
                env_vars={"MODE": "fast"},
                working_dir="site",
                py_modules=["lib/pinned_module.py"],
            ),
        )
        await cluster.deploy(Front, prices, name="front", route="/front", grpc=True)
        lasting = {"detached": True, "restart": "permanent"}
        counter = await cluster.spawn(Counter, 100, name="counter", resources={"CPU": 0.25}, **lasting)
        refs = {"keyed": runtime.with_key(prices, "a key"), **ended}
        await cluster.spawn(Holder, counter, prices, refs, RECORDS, name="holder", **lasting)


if __name__ == "__main__":
    trio.run(main)
