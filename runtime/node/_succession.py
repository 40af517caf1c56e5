"""Telling the head which earlier agents of this machine are gone, so that it does not wait for them.

Each agent leaves its address in the home. That is only a hint, as a home can be copied or shared, so the head
checks that nothing answers at the address before it gives the agent's work to others.
"""

import contextlib
import os
from dataclasses import asdict, replace
from pathlib import Path

from actors.basics import dataclass
from actors.wire import Address, Endpoint, parse_url
from runtime.base._home import Home
from runtime.base._platform import process_start
from runtime.base._records import read_record, write_record
from runtime.base._settings import ConfigError, Settings
from runtime.base._waiting import persistently
from runtime.model._daemons import NodeSpec
from runtime.services._membership import MembershipService


@dataclass(frozen=True)
class _Agent:
    id: str
    url: str
    pid: int
    started: str | None


class Succession:
    def __init__(self, spec: NodeSpec) -> None:
        self.wants_restart = True
        self._spec = spec
        self._last_exit = spec.last_exit

    async def report(self, endpoint: Endpoint, settings: Settings) -> None:
        """Call this each time that the node has joined."""
        self.wants_restart = settings.restart_daemons
        if self._spec.temporary_home:
            return
        own, home = endpoint.address, Home(self._spec.home)
        gone: dict[Path, _Agent | None] = {}
        with contextlib.suppress(OSError, ConfigError):
            for file in home.agents.glob("*.json"):
                gone[file] = None
                with contextlib.suppress(ConfigError):
                    gone[file] = agent = read_record(file, _Agent)
                    if agent and agent.pid != os.getpid() and process_start(agent.pid) == agent.started:
                        del gone[file]
            record = _Agent(str(own.id), own.url, os.getpid(), process_start(os.getpid()))
            write_record(home.agents / f"{own.id}.json", **asdict(record))
        # The head has just heard from this host, so a refusal from it is the machine's own word.
        earlier = [
            replace(own, url=each.url, id=each.id, node=each.id)
            for each in gone.values()
            if each and parse_url(each.url)[0] == parse_url(own.url)[0]
        ]
        if earlier or self._last_exit:
            membership = MembershipService.at(endpoint, Address(self._spec.head_url))
            await persistently(membership.succeed, str(own.id), earlier, self._last_exit)
        self._last_exit = ""
        for file in gone:
            with contextlib.suppress(OSError):
                file.unlink()
