"""In-process actors that write what happens to them in a shared list."""

from contextlib import asynccontextmanager

import trio

import actors


class Worker(actors.Actor):
    """Its start fails whenever `failures` has its name, once for each time that it has it."""

    def __init__(self, log, name, failures=()):
        self.log = log
        self.name = name
        self.failures = failures

    @asynccontextmanager
    async def lifespan(self):
        await trio.sleep(0.001)
        if self.name in self.failures:
            self.failures.remove(self.name)
            raise OSError(f"{self.name} cannot start")
        self.log.append(f"+{self.name}")
        try:
            yield
            await trio.sleep(0.001)
        except trio.Cancelled:
            self.log.append(f"!{self.name}")
            raise
        self.log.append(f"-{self.name}")

    async def ping(self) -> str:
        return self.name

    async def sleep(self, seconds: float) -> None:
        await trio.sleep(seconds)

    async def fail(self) -> None:
        raise ValueError(f"{self.name} failed")

    async def leave(self) -> None:
        actors.exit()

    async def stop(self, other: "Worker") -> None:
        await actors.stop(other)


class Parent(Worker):
    """Supervises one worker, and gives up at its second death."""

    @asynccontextmanager
    async def lifespan(self):
        async with super().lifespan(), actors.open_supervisor(max_restarts=1) as supervisor:
            self.worker = await supervisor.spawn(Worker, self.log, "child")
            yield

    async def child(self) -> Worker:
        return self.worker


async def end(ref, how):
    """End the running incarnation, wait for its death, and return the cause."""
    incarnation = (await actors.info(ref)).incarnation
    if how in ("kill", "stop"):
        await getattr(actors, how)(ref)
    else:
        await actors.tell({"crash": ref.fail, "exit": ref.leave}[how])
    return await actors.wait_dead(ref, incarnation)
