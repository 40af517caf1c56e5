"""The head's supervision tree."""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import trio

import actors
from actors.wire import WITNESS, Endpoint
from runtime.base._settings import Settings
from runtime.base.logs._format import log_as_json
from runtime.daemon._log_keeper import LogKeeper
from runtime.head._cluster_info import Front
from runtime.head._jobs import Jobs
from runtime.head.autoscaler._autoscaler import Autoscaler, Scaling
from runtime.head.directory._directory import Directory
from runtime.head.membership._client_leases import Leases
from runtime.head.membership._membership import Membership
from runtime.head.observe._collector import Collector
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.serving._controller import Controller
from runtime.head.storage._events import EventLog, Journal, record_event, use_journal
from runtime.head.storage._store import Store
from runtime.services._cluster_info import ClusterInfoService
from runtime.services._console import ConsoleService
from runtime.services._directory import DirectoryService
from runtime.services._jobs import JobsService
from runtime.services._membership import MembershipService
from runtime.services._observing import EventLogService, LogKeeperService
from runtime.services._scheduling import AutoscalerService, SchedulerService
from runtime.services._serving import ControllerService
from runtime.services._store import StoreService


@asynccontextmanager
async def open_head(
    endpoint: Endpoint, settings: Settings, store_path: Path, scaling: Scaling
) -> AsyncIterator[None]:
    # Links keep their limit. Between our own actors there is none, as recovery reads whole tables at once.
    endpoint.site.limits = replace(endpoint.site.limits, max_message_size=sys.maxsize)
    if settings.json_logs:
        log_as_json("head", None)
    log_folder = store_path.with_name("logs")
    with use_journal(Journal(log_folder, settings.max_log_file_size)) as journal:
        record_event("head", "head", f"the head has started at {endpoint.address.url}")
        # If one crashes, all start again from the store and the nodes, just as after a crash of the process.
        async with actors.open_supervisor("one_for_all") as supervisor:
            spawn = supervisor.spawn
            store = await spawn(Store, store_path, name=StoreService.published_as)
            epoch = await store.begin_epoch()
            scheduler = await spawn(Scheduler, name=SchedulerService.published_as)
            published = trio.Event()
            membership = await spawn(
                Membership,
                endpoint,
                settings,
                store,
                scheduler,
                epoch,
                published,
                name=MembershipService.published_as,
            )
            leases = await spawn(Leases, endpoint, settings, name="leases")
            directory = await spawn(
                Directory,
                endpoint,
                store,
                scheduler,
                membership,
                leases,
                epoch,
                name=DirectoryService.published_as,
            )
            jobs = await spawn(
                Jobs, store, directory, leases, endpoint.site.random, name=JobsService.published_as
            )
            controller = await spawn(
                Controller, endpoint, settings, store, directory, name=ControllerService.published_as
            )
            consoles = partial(ConsoleService.at, endpoint)
            autoscaler = await spawn(
                Autoscaler,
                scaling,
                settings,
                scheduler,
                membership,
                consoles,
                name=AutoscalerService.published_as,
            )
            url = endpoint.address.url
            front = await spawn(
                Front,
                url,
                settings,
                scheduler,
                membership,
                leases,
                controller,
                autoscaler,
                name=ClusterInfoService.published_as,
            )
            logs = await spawn(LogKeeper, log_folder, settings, name=LogKeeperService.published_as)
            collector = await spawn(
                Collector, endpoint, front, membership, controller, name=Collector.published_as
            )
            services = {
                Collector.published_as: collector,
                LogKeeperService.published_as: logs,
                EventLogService.published_as: await spawn(
                    EventLog, journal, name=EventLogService.published_as
                ),
                JobsService.published_as: jobs,
                StoreService.published_as: store,
                SchedulerService.published_as: scheduler,
                MembershipService.published_as: membership,
                DirectoryService.published_as: directory,
                ControllerService.published_as: controller,
                AutoscalerService.published_as: autoscaler,
            }
            for name, ref in {**services, ClusterInfoService.published_as: front, WITNESS: front}.items():
                endpoint.publish(name, ref)
            published.set()
            yield
