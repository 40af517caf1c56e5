"""The cluster's whole supervision tree, gathered by asking each of its processes."""

from collections.abc import Awaitable, Callable
from dataclasses import field
from typing import TypeVar

import trio

import actors
from actors.basics import dataclass
from actors.wire import ActorSummary, Address, Location, open_nursery
from runtime.client.observe._asking import pid_and_node, registry_at
from runtime.client.session._session import ClusterSession
from runtime.model._jobs import attempt_of
from runtime.model._specs import split_worker_id
from runtime.model._status import NodeStatus
from runtime.services._agent import AgentService
from runtime.services._directory import Overview
from runtime.services._key_store import StoreKeeperService, StoreProcess

T = TypeVar("T")

_ANSWER_SECONDS = 3.0
_ASKED_AT_ONCE = 32


@dataclass
class Branch:
    """A node of the tree: an actor, or, if it has no id, a process or a group."""

    label: str
    state: str = "running"
    id: str | None = None
    incarnation: int | None = None
    restarts: int = 0
    last_death: str | None = None
    pid: int | None = None
    node: str | None = None
    children: list["Branch"] = field(default_factory=list)


async def survey(session: ClusterSession) -> list[Branch]:
    return await _Survey(session).run()


class _Survey:
    def __init__(self, session: ClusterSession) -> None:
        self._session = session
        self._limiter = trio.CapacityLimiter(_ASKED_AT_ONCE)
        self._actors: dict[str, Branch] = {}

    async def run(self) -> list[Branch]:
        session = self._session
        status = await session.cluster_info.status()
        overviews = await session.directory.overview()
        head = Branch("head", pid=status.head.pid)
        nodes = [Branch(f"node {each.id}", each.state, pid=each.pid, node=each.id) for each in status.nodes]
        addresses = await session.cluster_info.clients()
        if not session.owns_actors:
            addresses = [each for each in addresses if each.id != session.owner]
        clients = {each.id: Branch(f"client {each.url}") for each in addresses}
        workers = [(each, self._add(each.summary)) for each in overviews]
        place = await StoreKeeperService.at(session.endpoint, session.head).peek()
        stores = []
        async with open_nursery() as nursery:
            if isinstance(place, StoreProcess):
                stores.append(Branch("store", pid=place.pid))
                nursery.start_soon(self._fill, stores[0], place.address)
            nursery.start_soon(self._fill, head, session.head)
            for node, branch in zip(status.nodes, nodes, strict=True):
                if node.state != "dead":
                    nursery.start_soon(self._fill_node, branch, node)
            for address in addresses:
                nursery.start_soon(self._fill, clients[address.id], address)
            for overview, branch in workers:
                if (location := overview.summary.location) is not None and location.address is not None:
                    nursery.start_soon(self._fill, branch, location.address)
        detached = Branch("detached")
        for overview, branch in workers:
            (self._parent_of(overview, head, clients) or detached).children.append(branch)
        for id in list(clients):
            if (job := self._actors.get(attempt_of(str(id)))) is not None:
                job.children.append(clients.pop(id))
        others = [each for each in (*clients.values(), detached) if each.children]
        return [head, *stores, *nodes, *others]

    def _parent_of(
        self, overview: Overview, head: Branch, clients: dict[str | None, Branch]
    ) -> Branch | None:
        if overview.replica is not None:
            return _find_grandchild(head, f"Deployment({overview.replica.deployment})")
        if overview.owner is None and attempt_of(overview.summary.id):
            return _find_grandchild(head, "Jobs(jobs)")
        if overview.summary.parent in self._actors:
            return self._actors[overview.summary.parent]
        if overview.owner is not None and "." in overview.owner:
            return self._actors.get(split_worker_id(overview.owner)[0])
        return clients.get(overview.owner)

    def _add(self, summary: ActorSummary) -> Branch:
        branch = self._actors[summary.id] = Branch(summary.label, summary.state, summary.id)
        branch.incarnation = summary.incarnation
        branch.restarts, branch.last_death = summary.restarts, summary.last_death
        branch.pid, branch.node = pid_and_node(summary)
        return branch

    async def _fill(self, process: Branch, address: Address) -> None:
        """Put the actors that run inside a process under its branch."""
        registry = registry_at(self._session.endpoint, address)
        summaries = await self._ask(process, registry.summarize)
        for summary, branch in [(each, self._add(each)) for each in summaries]:
            self._actors.get(summary.parent or "", process).children.append(branch)
            process.pid = process.pid or branch.pid

    async def _fill_node(self, branch: Branch, node: NodeStatus) -> None:
        address = Address(node.address, node.id, node.id, self._session.head)
        await self._fill(branch, address)
        if not branch.children:
            return
        agent = AgentService.at(self._session.endpoint, address)
        own: list[tuple[str, Location]] = await self._ask(branch, agent.list_own_workers)
        for label, location in own:
            number = location.incarnation
            worker = Branch(
                label, incarnation=number, restarts=number - 1, pid=location.pid, node=location.node
            )
            keepers = (each for each in branch.children if each.label.startswith(f"{label}Keeper"))
            next(keepers, branch).children.append(worker)
            if location.address is not None:
                await self._fill(worker, location.address)

    async def _ask(self, process: Branch, question: Callable[[], Awaitable[list[T]]]) -> list[T]:
        async with self._limiter:
            try:
                with trio.fail_after(_ANSWER_SECONDS):
                    return await question()
            except (trio.TooSlowError, actors.ActorDied, actors.ActorUnreachable):
                process.state = "not answering"
                return []


def _find_grandchild(head: Branch, label: str) -> Branch | None:
    return next((each for child in head.children for each in child.children if each.label == label), None)
