"""The machines of a run: those of any simulated cluster, with ports, installers and disks that can fail."""

import errno
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

from runtime.head.storage._connection import open_sqlite
from runtime.services._worker import BOOT
from runtime.testing._daemons import HEAD, Daemons
from runtime.testing._machines import Launcher, Process, current_process
from tests.simulation.history import MEMORY, Exited, Joined, Launched, record
from tests.simulation.ports import Port, run_with_a_loop
from tests.simulation.subprocesses import installed_in

_OWN_WORKERS = ("Ingress", "EnvAgent")


class Site(Daemons):
    def __init__(self, *args) -> None:
        self.head_machines = [HEAD]
        self.has_ingresses = False
        self.ports: dict[str, Port] = {}
        self.sickness: dict[str, str] = {}
        """How each sick machine fails to start a worker: "cannot fork", or "exits" at once."""
        self.installers: dict[str, str] = {}
        """What is wrong with uv on each machine: it is "slow", "failing" or "killed"."""
        self.disk_seconds = 0.0
        """How long each call of a head to its store takes."""
        self.locks: dict[Path, Process] = {}
        self.own_workers: dict[Process, str] = {}
        """The label of each process that a node has started for itself."""
        super().__init__(*args)

    def hardware_of(self, agent: Process):
        hardware = replace(super().hardware_of(agent), launcher=_Launcher(self, agent))
        agent.site = self
        if not self.has_ingresses:
            return hardware
        agent.port = self.ports[agent.machine] = Port(agent)
        return replace(hardware, ingress_fds=(-1, -1))

    def running(self) -> list[str]:
        """The ids of the living workers that the head asked for."""
        return [each.worker for each in self.world.workers() if each not in self.own_workers]

    def open_store(self, path, setup, read_all, run):
        """Stands in for `open_sqlite`."""

        async def run_slowly(function):
            await self.wait_for_the_disk()
            return await run(function)

        return open_sqlite(path, setup, read_all, run_slowly)

    async def wait_for_the_disk(self) -> None:
        if self.disk_seconds:
            await trio.sleep(self.disk_seconds)

    def replace_head(self, dead: Process) -> None:
        self.start_head()

    def _note_join(self) -> None:
        agent = current_process.get()
        record(MEMORY, Joined(agent.name, agent.machine))
        super()._note_join()


class _Launcher(Launcher):
    def __init__(self, site: Site, agent: Process) -> None:
        super().__init__(site.world, agent)
        self._site = site

    async def launch(self, argument, *, memory_size, fds=()):
        site, machine, boot = self._site, self._agent.machine, BOOT.decode(argument)
        if site.sickness.get(machine) == "cannot fork":
            await trio.lowlevel.checkpoint()
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        process = await super().launch(argument, memory_size=memory_size, fds=fds)
        process.site, process.port, spec = site, getattr(self._agent, "port", None), boot.assignment.spec
        if spec.label in _OWN_WORKERS:
            site.own_workers[process] = spec.label
        packages = spec.program.env and spec.program.env.packages
        wanted, found = list(packages.requirements if packages else ()), installed_in(boot.env_folders.venv)
        record(MEMORY, Launched(process.worker, machine, wanted, found))
        process.on_exit.append(partial(record, MEMORY, Exited(process.worker)))
        return process

    async def serve(self, boot, fds, process):
        if self._site.sickness.get(process.machine) == "exits":
            current_process.get().exit(1)
        elif fds:
            await run_with_a_loop(partial(super().serve, boot, fds), process)
        else:
            await super().serve(boot, fds, process)
