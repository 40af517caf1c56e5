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
from runtime.client._console import console_at
from runtime.daemon._log_keeper import LOGS, LogKeeper
from runtime.head._cluster_info import FRONT, Front
from runtime.head._jobs import Jobs
from runtime.head.autoscaler._autoscaler import AUTOSCALER, Autoscaler, Scaling
from runtime.head.directory._directory import DIRECTORY, Directory
from runtime.head.membership._client_leases import Leases
from runtime.head.membership._membership import MEMBERSHIP, Membership
from runtime.head.observe._collector import COLLECTOR, Collector
from runtime.head.scheduling._scheduler import SCHEDULER, Scheduler
from runtime.head.serving._controller import CONTROLLER, Controller
from runtime.head.storage._events import EVENTS, EventLog, Journal, record_event, use_journal
from runtime.head.storage._store import STORE, Store
from runtime.model._jobs import JOBS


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
            store = await spawn(Store, store_path, name=STORE)
            epoch = await store.begin_epoch()
            scheduler = await spawn(Scheduler, name=SCHEDULER)
            published = trio.Event()
            membership = await spawn(
                Membership, endpoint, settings, store, scheduler, epoch, published, name=MEMBERSHIP
            )
            leases = await spawn(Leases, endpoint, settings, name="leases")
            directory = await spawn(
                Directory, endpoint, store, scheduler, membership, leases, epoch, name=DIRECTORY
            )
            jobs = await spawn(Jobs, store, directory, leases, endpoint.site.random, name=JOBS)
            controller = await spawn(Controller, endpoint, settings, store, directory, name=CONTROLLER)
            consoles = partial(console_at, endpoint)
            autoscaler = await spawn(
                Autoscaler, scaling, settings, scheduler, membership, consoles, name=AUTOSCALER
            )
            url = endpoint.address.url
            front = await spawn(
                Front, url, settings, scheduler, membership, leases, controller, autoscaler, name=FRONT
            )
            logs = await spawn(LogKeeper, log_folder, settings, name=LOGS)
            collector = await spawn(Collector, endpoint, front, membership, controller, name=COLLECTOR)
            services = {
                COLLECTOR: collector,
                LOGS: logs,
                EVENTS: await spawn(EventLog, journal, name=EVENTS),
                JOBS: jobs,
                STORE: store,
                SCHEDULER: scheduler,
                MEMBERSHIP: membership,
                DIRECTORY: directory,
                CONTROLLER: controller,
                AUTOSCALER: autoscaler,
            }
            for name, ref in {**services, FRONT: front, WITNESS: front}.items():
                endpoint.publish(name, ref)
            published.set()
            yield
