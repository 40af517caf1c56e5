"""The head's supervision tree. A crash restarts only the actors whose state depends on the one that crashed.

one_for_one: logs, events, metrics              Nothing depends on these.
one_for_all: store, scheduler, membership,      Each holds part of one picture of the cluster, so they all
             leases, directory, controller,     start again from the store and the nodes.
             Dependents
             └── one_for_one: jobs, autoscaler, cluster info
"""

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple, cast

import trio

import actors
from actors.wire import DEATH_REPORTER_SERVICE, Endpoint
from runtime.base._settings import Settings
from runtime.base.logs._format import log_as_json
from runtime.daemon._log_keeper import LogKeeper
from runtime.head._cluster_info import ClusterInfo
from runtime.head._jobs import Jobs
from runtime.head.autoscaler._autoscaler import Autoscaler, AutoscalerSetup
from runtime.head.directory._directory import Directory
from runtime.head.membership._client_leases import ClientLeases
from runtime.head.membership._membership import Membership
from runtime.head.observe._collector import Collector
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.serving._controller import Controller
from runtime.head.storage._events import EventLog, Journal, record_event, use_journal
from runtime.head.storage._store import Store
from runtime.services._base import SystemService, open_unlimited_supervisor
from runtime.services._console import ConsoleService

S = TypeVar("S", bound=SystemService)
Args = TypeVarTuple("Args")


@asynccontextmanager
async def open_head(
    endpoint: Endpoint, settings: Settings, store_path: Path, scaling: AutoscalerSetup
) -> AsyncIterator[None]:
    # Recovery reads whole tables in one call, so only the links to other processes keep the size limit.
    endpoint.actor_host.limits = replace(endpoint.actor_host.limits, max_message_size=sys.maxsize)
    if settings.json_logs:
        log_as_json("head", None)
    log_folder = store_path.with_name("logs")
    with use_journal(Journal(log_folder, settings.max_log_file_size)) as journal:
        record_event("head", "head", f"the head has started at {endpoint.address.url}")
        async with (
            open_unlimited_supervisor() as observers,
            _open_core(endpoint, settings, store_path, scaling),
        ):
            await _spawn(observers, LogKeeper, log_folder, settings)
            await _spawn(observers, EventLog, journal)
            await _spawn(observers, Collector, endpoint)
            _publish(endpoint, observers)
            yield


@asynccontextmanager
async def _open_core(
    endpoint: Endpoint, settings: Settings, store_path: Path, scaling: AutoscalerSetup
) -> AsyncIterator[None]:
    published = trio.Event()

    async def start_dependents(supervisor: actors.Supervisor) -> None:
        await _spawn(supervisor, Jobs, store, directory, leases, endpoint.actor_host.random)
        consoles = partial(ConsoleService.at, endpoint)
        autoscaler = await _spawn(supervisor, Autoscaler, scaling, settings, scheduler, membership, consoles)
        url = endpoint.address.url
        info = await _spawn(
            supervisor, ClusterInfo, url, settings, scheduler, membership, leases, controller, autoscaler
        )
        _publish(endpoint, supervisor)
        endpoint.publish(DEATH_REPORTER_SERVICE, info)

    async with actors.open_supervisor("one_for_all") as core:
        store = await _spawn(core, Store, store_path)
        epoch = await store.begin_epoch()
        scheduler = await _spawn(core, Scheduler)
        membership = await _spawn(core, Membership, endpoint, settings, store, scheduler, epoch, published)
        leases = await core.spawn(ClientLeases, endpoint, settings, name="leases")
        directory = await _spawn(core, Directory, endpoint, store, scheduler, membership, leases, epoch)
        controller = await _spawn(core, Controller, endpoint, settings, store, directory)
        await core.spawn(Dependents, start_dependents, name="dependents")
        # Only now, so that no other process sees a head that has half recovered.
        _publish(endpoint, core)
        published.set()
        yield


class Dependents(actors.Actor):
    """Supervises the actors that must restart when the core does, and that the core can do without."""

    def __init__(self, start_children: Callable[[actors.Supervisor], Awaitable[None]]) -> None:
        self._start_children = start_children

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_supervisor() as supervisor:
            await self._start_children(supervisor)
            yield


async def _spawn(supervisor: actors.Supervisor, cls: Callable[[*Args], S], *args: *Args) -> S:
    return await supervisor.spawn(cls, *args, name=cast(type[S], cls).published_as)


def _publish(endpoint: Endpoint, supervisor: actors.Supervisor) -> None:
    for child in supervisor.children():
        endpoint.publish(str(child.name), child.ref)
