"""What the head remembers of earlier deploys levels off."""

import gc
import sys
import types

import trio

import actors
import runtime
import runtime.testing
from actors import wire
from runtime.head.observe import _history, _ledger
from runtime.head.storage import _events

LARGE = 100_000
NOT_THE_HEADS = "trio", "runtime.testing", "actors.testing", "_contextvars", "logging"


class Model(actors.Actor):
    def __init__(self, number: int, weights: bytes) -> None: ...

    async def predict(self) -> None: ...


def bytes_in_head():
    """Add up all that the head's actors lead to. The other simulated processes are behind the network."""
    gc.collect()
    waiting = [each for each in gc.get_objects() if str(type(each).__module__).startswith("runtime.head")]
    seen, total = set(), 0
    while waiting:
        each = waiting.pop()
        is_code = isinstance(each, type | types.ModuleType | types.FunctionType)
        if not (id(each) in seen or is_code or str(type(each).__module__).startswith(NOT_THE_HEADS)):
            seen.add(id(each))
            total += sys.getsizeof(each)
            waiting += gc.get_referents(each)
    return total


async def growth_per_deploy(rounds):
    sizes = []
    async with runtime.testing.open_simulated_cluster(nodes=1) as cluster:
        cluster._session.shipper.ignores_envs = False
        for start in 0, rounds:
            for number in range(start, start + rounds):
                for name in "updated", "removed":
                    env = runtime.Env(env_vars={"LARGE": f"{name}{number}".ljust(LARGE, "x")})
                    model = await cluster.deploy(Model, number, bytes(LARGE), name=name, env=env)
                    await model.predict()
                await cluster.undeploy("removed")
            await trio.sleep(100)
            sizes.append(bytes_in_head())
    return (sizes[1] - sizes[0]) / (2 * rounds)


async def test_a_deploy_leaves_nothing_once_the_histories_are_full(autojump_clock, monkeypatch):
    make = wire.BoundedDict.__init__
    monkeypatch.setattr(wire.BoundedDict, "__init__", lambda self, limit: make(self, min(limit, 8)))
    monkeypatch.setattr(_events, "EVENTS_KEPT", 8)
    monkeypatch.setattr(_ledger, "_MAX_VERSIONS", 4)
    monkeypatch.setattr(_history, "_PERIODS_KEPT", 1)
    assert await growth_per_deploy(16) < 100


async def test_the_history_has_no_arguments_or_environments(autojump_clock):
    assert await growth_per_deploy(3) < LARGE / 5
