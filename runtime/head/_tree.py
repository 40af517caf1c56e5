"""The head's supervision tree. A crash restarts only the actors whose state depends on the one that crashed.

one_for_one: logs, events, requests, metrics,   Nothing depends on these. `__main__` adds the dashboard.
             the keeper of the key store
one_for_all: store, scheduler, membership,      Each holds part of one picture of the cluster, so they all
             leases, directory, controller,     start again from the store and the nodes.
             Dependents
             └── one_for_one: jobs, autoscaler, cluster info
"""

import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, TypeVarTuple, cast

import trio

import actors
from actors import Supervisor
from actors.basics import dataclass
from actors.wire import DEATH_REPORTER_SERVICE, Endpoint
from runtime.base._settings import Settings
from runtime.base.logs._format import log_as_json
from runtime.client.code._unshipped import is_simulated
from runtime.client.keyed._store import reach_key_store
from runtime.daemon._log_keeper import LogKeeper
from runtime.head._cluster_info import ClusterInfo
from runtime.head._jobs import Jobs
from runtime.head.autoscaler._autoscaler import Autoscaler, AutoscalerSetup
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.membership._client_leases import ClientLeases
from runtime.head.membership._membership import Membership
from runtime.head.observe._collector import Collector
from runtime.head.observe._counter import RequestCounter
from runtime.head.observe._ledger import RequestLedger
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.serving._controller import Controller
from runtime.head.storage._connection import StoreSetup
from runtime.head.storage._events import EventLog, Journal, record_event, use_journal
from runtime.head.storage._key_store_keeper import StoreKeeper, StoreLauncher
from runtime.head.storage._store import Store
from runtime.model._store_url import PostgresUrl
from runtime.services._base import SystemService, open_unlimited_supervisor, start_service
from runtime.services._key_store import KeyStoreService

S = TypeVar("S", bound=SystemService)
Args = TypeVarTuple("Args")

_SIMULATED_DATE = 1e9


@asynccontextmanager
async def open_head(
    endpoint: Endpoint,
    settings: Settings,
    store_setup: StoreSetup,
    log_folder: Path,
    scaling: AutoscalerSetup,
    keys: StoreLauncher | PostgresUrl,
    epoch: int | None = None,
) -> AsyncIterator[None]:
    """Run a head. `epoch` is from `raise_epoch`, and without one the head raises the store's epoch itself."""
    # Recovery reads whole tables in one call, so only the links to other processes keep the size limit.
    endpoint.actor_host.limits = replace(endpoint.actor_host.limits, max_message_size=sys.maxsize)
    if settings.json_logs:
        log_as_json("head", None)
    requests = RequestLedger()
    with use_journal(Journal(log_folder, settings.max_log_file_size)) as journal:
        record_event("head", "head", f"the head has started at {endpoint.address.url}")
        async with (
            open_unlimited_supervisor() as observers,
            actors.open_background() as nursery,
            actors.open_supervisor("one_for_all") as core,
        ):
            await start_service(observers, endpoint, StoreKeeper, keys)
            context = copy_context()
            key_store = reach_key_store(
                endpoint, endpoint.address, lambda task: context.run(nursery.start_soon, task)
            )
            store = await _spawn(core, Store, store_setup, epoch, journal)
            # A canary's trial begins from the totals, so they must be there before the controller starts.
            stored, now = await store.read_requests(), trio.current_time()
            requests.load(*stored, now, _SIMULATED_DATE + now if is_simulated(endpoint) else time.time())
            await _start_core(core, endpoint, settings, store, scaling, requests, key_store)
            await start_service(observers, endpoint, LogKeeper, log_folder, settings)
            await start_service(observers, endpoint, EventLog, journal)
            await start_service(observers, endpoint, RequestCounter, endpoint, requests, store)
            await start_service(observers, endpoint, Collector, endpoint, requests)
            yield


async def _start_core(
    core: Supervisor,
    endpoint: Endpoint,
    settings: Settings,
    store: Store,
    scaling: AutoscalerSetup,
    requests: RequestLedger,
    key_store: KeyStoreService,
) -> None:
    epoch = await store.begin_epoch()
    scheduler = await _spawn(core, Scheduler)
    membership = await _spawn(core, Membership, endpoint, settings, store, scheduler, epoch)
    leases = await core.spawn(ClientLeases, endpoint, settings, name="leases")
    head = HeadContext(endpoint, settings, epoch, store, scheduler, membership, leases, requests, key_store)
    directory = await _spawn(core, Directory, head)
    controller = await _spawn(core, Controller, head, directory)
    await core.spawn(Dependents, head, directory, controller, scaling, name="dependents")


@dataclass(eq=False)
class Dependents(actors.Actor):
    """Supervises the actors that must restart when the core does, and that the core can do without.

    It starts after the core and stops before it, so it also publishes the core. No other process then sees a
    head that has only half recovered, whether its process or only its tree has restarted.
    """

    head: HeadContext
    directory: Directory
    controller: Controller
    scaling: AutoscalerSetup

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        head, endpoint = self.head, self.head.endpoint
        async with actors.open_supervisor() as supervisor:
            await start_service(supervisor, endpoint, Jobs, head, self.directory)
            autoscaler = await start_service(supervisor, endpoint, Autoscaler, head, self.scaling)
            info = await start_service(
                supervisor, endpoint, ClusterInfo, head, self.directory, self.controller, autoscaler
            )
            endpoint.publish(DEATH_REPORTER_SERVICE, info)
            core = {
                Store.published_as: head.store,
                Scheduler.published_as: head.scheduler,
                Membership.published_as: head.membership,
                "leases": head.leases,
                Directory.published_as: self.directory,
                Controller.published_as: self.controller,
            }
            with ExitStack() as stack:
                for name, ref in core.items():
                    endpoint.publish(name, ref)
                    stack.callback(endpoint.withdraw, name)
                yield


async def _spawn(supervisor: Supervisor, cls: Callable[[*Args], S], *args: *Args) -> S:
    """Like `start_service`, but leave it to the caller to publish the service."""
    return await supervisor.spawn(cls, *args, name=cast(type[S], cls).published_as)
