"""The application that surface.py runs in order to see every JSON field and exit code."""

import logging
import os
import threading

import trio

import actors
import runtime
from runtime.autoscaler.providers import Instance, Provider


class Probe(actors.Actor, concurrency=4):
    @runtime.endpoint
    async def add(self, count: int) -> int:
        logging.getLogger("probe").info("adding")
        return count + 1

    @runtime.endpoint
    async def fail(self) -> None:
        raise ValueError("on purpose")

    @runtime.endpoint
    async def variables(self) -> list[str]:
        return list(os.environ)


class Busy(actors.Actor):
    """Always has a running call with a subtask, a waiting call, a busy thread and a child."""

    async def work(self) -> None:
        threading.Thread(target=wait_on_thread, daemon=True).start()
        async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
            await supervisor.spawn(Probe)
            nursery.start_soon(wait_in_task)


def wait_on_thread():
    threading.Event().wait()


async def wait_in_task():
    await trio.sleep_forever()


class Broken(actors.Actor):
    def __init__(self):
        raise ValueError("on purpose")


class Pretend(Provider):
    """Nodes of the type `slow` stay pending, and the others fail to launch."""

    def __init__(self, options, node_types):
        super().__init__(options, node_types)
        self.launched = {}

    async def launch(self, node_type, key):
        if node_type.name != "slow":
            raise OSError("on purpose")
        self.launched[key] = Instance(key, node_type.name)

    async def terminate(self, key):
        self.launched.pop(key, None)

    async def instances(self):
        return list(self.launched.values())
