"""The actor that answers questions about the cluster as a whole, such as its status."""

import os
from dataclasses import replace

import trio

import actors
from actors.wire import Address, ProcessStatus
from runtime.base._resources import Resources
from runtime.head.autoscaler._autoscaler import Autoscaler
from runtime.head.directory._context import HeadContext
from runtime.head.directory._directory import Directory
from runtime.head.serving._backlog import with_backlogs
from runtime.head.serving._controller import Controller
from runtime.model._status import HeadStatus, NodeStatus, Status
from runtime.services._cluster_info import ClusterInfoService, Introduction
from runtime.services._election import ElectionService
from runtime.services._key_store import StoreKeeperService, StoreProcess, StoreTrouble


class ClusterInfo(ClusterInfoService, concurrency=1_000_000, grace=0):
    def __init__(
        self, head: HeadContext, directory: Directory, controller: Controller, autoscaler: Autoscaler
    ) -> None:
        self._head = head
        self._directory = directory
        self._controller = controller
        self._autoscaler = autoscaler

    async def introduce(self, client: Address | None) -> Introduction:
        if client is not None:
            await self._head.leases.hold(client)
        if (info := await self._head.membership.first_alive()) is None:
            return Introduction(self._head.settings)
        return Introduction(self._head.settings, info.http_url, info.grpc_address, info.id)

    async def reintroduce(self, node: str | None) -> Introduction:
        await self._head.membership.wait_replaceable(node)
        return await self.introduce(None)

    async def status(self) -> Status:
        report = await self._autoscaler.report()
        set_aside = await self._head.membership.reasons_for_setting_aside()
        notes = report.notes | {id: f"set aside, because {reason}" for id, reason in set_aside.items()}
        notes |= await self._head.membership.reasons_for_deaths()
        usage = {load.id: load.used for load in await self._head.scheduler.loads()}
        nodes = [
            NodeStatus(
                id=info.id,
                state=state,
                pid=info.pid,
                address=info.address.url,
                http_url=info.http_url,
                resources=info.resources,
                used={name: usage.get(info.id, {}).get(name, 0.0) for name in info.resources},
                grpc_address=info.grpc_address,
                labels=info.labels,
                note=notes.get(info.id, ""),
                release=info.release,
                set_aside=set_aside.get(info.id),
            )
            for info, state in await self._head.membership.nodes()
        ]
        living = [node for node in nodes if node.state != "dead"]
        serving = next((node for node in nodes if node.state == "alive"), None)
        deployments = await with_backlogs(await self._controller.status(), self._head.key_store)
        now = trio.current_time()
        return Status(
            head=await self._head_status(),
            http_url=serving.http_url if serving else None,
            nodes=nodes,
            demands=report.demands,
            deployments=[self._head.requests.describe(each, now) for each in deployments],
            grpc_address=serving.grpc_address if serving else None,
            pending_nodes=report.pending,
            failed_nodes=report.failed,
            resources=_add_up([node.resources for node in living]),
            used=_add_up([node.used for node in living]),
            reservations=await self._directory.reservations(),
        )

    async def _head_status(self) -> HeadStatus:
        endpoint, address = self._head.endpoint, self._head.endpoint.address
        standbys = await ElectionService.at(endpoint, address).standbys() if endpoint.leaders.members else []
        head = HeadStatus(os.getpid(), address.url, epoch=self._head.epoch, standbys=standbys)
        match await StoreKeeperService.at(endpoint, address).peek():
            case StoreProcess(pid=pid):
                return replace(head, store="SQLite", store_pid=pid)
            case StoreTrouble(reason):
                return replace(head, store=f"cannot start: {reason}")
            case url:
                return replace(head, store=str(url) if url else None)

    async def clients(self) -> list[Address]:
        return await self._head.leases.clients()

    @actors.idempotent
    async def process_status(self, process: Address, abandoned: list[tuple[int, int]]) -> ProcessStatus:
        """Act as the head's `DeathReporter`, by asking the actor that watches this kind of process."""
        reporter = self._head.membership if _is_part_of_node(process) else self._head.leases
        return await reporter.process_status(process, abandoned)


def _add_up(amounts: list[Resources]) -> Resources:
    names = sorted({name for each in amounts for name in each})
    return {name: round(sum(each.get(name, 0.0) for each in amounts), 4) for name in names}


def _is_part_of_node(process: Address) -> bool:
    """Whether this is a node's agent or worker. A client is neither, even if a worker has opened it."""
    return process.node in (process.id, process.witness and process.witness.id) and process.node is not None
