"""Tests that direct a simulated cluster step by step, on the mock clock and with the default settings."""

import inspect
from collections.abc import AsyncIterator
from contextlib import contextmanager

import trio

import actors
import runtime
from runtime.client.session._session import current_session
from runtime.testing._daemons import HEAD, Daemons
from runtime.testing._machines import Process
from tests.simulation.history import Crash
from tests.simulation.scenario import simulate

reached = []
"""The incarnation behind each start of `Tally.add`. Simulated workers share this process."""


class Tally(actors.Actor):
    def __init__(self):
        self.total = 0

    async def add(self) -> int:
        reached.append(actors.current_incarnation())
        self.total += 1
        return self.total

    async def node(self) -> str:
        return current_session().endpoint.address.node

    @actors.stream
    async def count(self) -> AsyncIterator[int]:
        yield self.total

    async def hang(self) -> None:
        await trio.sleep_forever()

    async def hold(self, other: "Tally") -> None:
        await other.add()
        self.held = other

    async def give(self) -> "Tally":
        return self.held

    async def spawn_child(self) -> None:
        await runtime.current_cluster().spawn(Tally)


def scripted(script, daemons=Daemons):
    """Makes a test of `async def script(stage, cluster, ...)`. It starts with the nodes `a` and `b`."""

    def test(tmp_path, **parameters):
        async def main(simulated):
            simulated.settings = parameters.get("settings", runtime.Settings())
            simulated.world.links.default_delay = 0.001
            stage = Stage(simulated)
            for machine in "ab":
                simulated.add_node(machine, 4)
            async with stage.connect("client") as cluster:
                await trio.sleep(1)
                with trio.fail_after(600):
                    await script(stage, cluster, **parameters)

        reached.clear()
        history = simulate(0, main, tmp_path, daemons)
        assert not [event for event in history if isinstance(event, Crash)]

    folder = inspect.Parameter("tmp_path", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([folder, *list(inspect.signature(script).parameters.values())[2:]])
    test.__name__ = script.__name__
    return test


class Stage:
    def __init__(self, simulated):
        self.simulated = simulated
        self.world = simulated.world

    def connect(self, machine):
        return self.simulated.connect(Process(self.world, machine))

    async def restart_head(self):
        self.simulated.head.kill()
        await trio.sleep(0.1)
        self.simulated.start_head()

    def workers(self, machine=None):
        return {each.worker for each in self.world.living(machine) if each.worker}

    async def machine_of(self, ref):
        info = await actors.info(ref)
        [machine] = [
            each.machine for each in self.world.workers() if each.worker == f"{info.id}.{info.incarnation}"
        ]
        return machine

    @contextmanager
    def fault(self, kind, machine):
        if kind in ("frozen", "agent frozen"):
            processes = self.world.living(machine) if kind == "frozen" else [self.simulated.nodes[machine]]
            for process in processes:
                process.pause()
            yield
            for process in processes:
                process.resume()
        else:
            others = {
                "cut off": (HEAD, "client", "a", "b"),
                "cut from head": [HEAD],
                "cut from client": ["client"],
            }
            pairs = self.world.links.sever([machine], others[kind])
            yield
            self.world.links.heal(pairs)


async def node_states(cluster):
    return sorted(node.state for node in (await cluster.status()).nodes)
