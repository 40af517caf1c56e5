"""Finding the process that an address with no id stands for.

Usually that is whichever process answers at the address. But several processes can form a group, in which
one leads for a numbered term while the others stand by, as a cluster's heads do. Every such address then
stands for the group's leader, so a ref that names an earlier leader keeps working. The group's members decide
who leads. Here they only say so, in each handshake.

A process never leaves a group that it has followed. Whatever else appears at a member's address has other
records, and would end all the work that it does not know.
"""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import trio

from actors._base.addresses import Address
from actors._base.bounded_dict import BoundedDict
from actors._base.causes import ProcessExited
from actors._base.changes import ChangeNotifier
from actors._base.errors import ActorError, ActorUnreachable
from actors._base.nurseries import open_nursery, open_trio_background
from actors._base.simulation import tick
from actors._transport.handshake import GroupView
from actors._transport.network import split_urls
from actors._transport.started_calls import DeathNotice

if TYPE_CHECKING:
    from actors._remote.endpoint import Endpoint
    from actors._remote.reconnector import Reconnector

logger = logging.getLogger("actors")

_OUTSIDER = (
    "the head there has another store than this cluster's; start it with the cluster's own, or else restart "
    "this process to join it"
)
_SHORTEST_PAUSE_SECONDS = 0.03
_LONGEST_PAUSE_SECONDS = 0.5


class NoLeader(ActorUnreachable):
    """A member of the group answered, and none that leads did."""


class Leaders:
    """What one endpoint knows of the group, and its own part in the group if it has one."""

    def __init__(self, endpoint: "Endpoint") -> None:
        self.group_id = ""
        self.members: list[str] = []
        """The group's URLs, with the leader's first."""
        self.changes = ChangeNotifier()
        self.own_term = 0
        """Above zero while this process leads."""
        self._why_standing_by = ""
        self._endpoint = endpoint
        self._answering: BoundedDict[str, Address] = BoundedDict(64)
        self._leader: Address | None = None
        self._latest_term = 0
        self._is_searching = False
        self._outsiders: set[str] = set()
        self._trouble = ActorUnreachable("", False, "it is not running")

    def view(self) -> GroupView | None:
        view = GroupView(self.group_id, tuple(self.members), self.own_term, self._why_standing_by)
        return view if self.members else None

    def adopt(self, view: GroupView | None) -> None:
        """Start with what another process knows, as the head that this one is given may be gone."""
        if view is not None:
            self.group_id = view.id
            self.set_members(view.members)

    def is_outsider(self, url: str, view: GroupView | None) -> bool:
        if not self.group_id or (view is not None and view.id in ("", self.group_id)):
            return False
        if url not in self._outsiders:
            self._outsiders.add(url)
            logger.warning("not following %s: %s", url, _OUTSIDER)
        return True

    def all_urls(self, url: str) -> str:
        """Return `url` with the group's other members added, for a process that knows nothing yet."""
        return ",".join(dict.fromkeys([*self.members, *split_urls(url)]))

    def set_members(self, members: list[str] | tuple[str, ...]) -> None:
        if self.members != list(members):
            self.members = list(members)
            self.changes.notify()
            if self.own_term:
                for link in self._endpoint.links():
                    link.send_members(self.members)

    def stand_by(self, reason: str) -> None:
        self.own_term, self._why_standing_by = 0, reason

    def lead(self, term: int) -> None:
        self.own_term, self._why_standing_by = term, ""
        self._follow(self._endpoint.address, term)

    def hear_members(self, sender: Address, members: list[str] | tuple[str, ...]) -> None:
        """Believe only the leader."""
        if self._leader is not None and sender.id == self._leader.id and not self._why_standing_by:
            self.set_members(members)

    async def find(self, url: str) -> Address:
        """See `Endpoint.identify`."""
        if (known := self._known(url)) is not None:
            return known
        if not self.members:
            return await self._search(url, 0)
        if self._is_searching:
            await self.changes.wait_until(lambda: not self._is_searching or self._known(url))
            if (known := self._known(url)) is not None:
                return known
            raise type(self._trouble)(url, False, self._trouble.reason)
        self._is_searching = True
        try:
            return await self._search(url, self._latest_term)
        except ActorUnreachable as error:
            self._trouble = error
            raise
        finally:
            self._is_searching = False
            self.changes.notify()

    async def wait_leader_gone(self) -> None:
        """Return once the leader that was last found has ended or been replaced. With no group, never."""
        if self._leader is None:
            await trio.sleep_forever()
        elif reconnector := self._endpoint.reconnector_of(self._leader):
            link = reconnector.link
            await link.changes.wait_until(lambda: link.closed)

    def _known(self, url: str) -> Address | None:
        endpoint = self._endpoint
        if self.own_term or (url == endpoint.address.url and not self.members):
            return endpoint.address
        known = self._leader if self.members else self._answering.get(url)
        return known if known is not None and endpoint.reconnector_of(known) else None

    async def _search(self, url: str, lowest_term: int) -> Address:
        search = _Search(self._endpoint, split_urls(url), self.members, lowest_term)
        found, view = await search.run()
        if self.own_term:
            return self._endpoint.address
        if view is None:
            self._leader, self._latest_term = None, 0
            self.set_members([])
            self._answering.put(url, found)
        elif view.term >= self._latest_term:
            self.group_id = view.id
            self._follow(found, view.term)
            self.hear_members(found, view.members)
        return self._known(url) or found

    def _follow(self, leader: Address, term: int) -> None:
        endpoint, earlier = self._endpoint, self._leader
        self._leader, self._latest_term = leader, term
        if earlier is not None and earlier.id != leader.id and (old := endpoint.reconnector_of(earlier)):
            # It may be only frozen, but it will never answer as the leader again.
            old.link.close(DeathNotice(ProcessExited()))
        if leader is not endpoint.address:
            endpoint.outgoing_to(leader)
            if (reconnector := endpoint.reconnector_of(leader)) and not reconnector.is_watched:
                reconnector.is_watched = True
                endpoint.start_task(self._watch, reconnector, term)
        self.changes.notify()

    async def _watch(self, leader: "Reconnector", term: int) -> None:
        """Look for a successor whenever the leader falls silent, long before its link would be given up."""
        link = leader.link
        while not link.closed:
            await link.changes.wait_until(lambda: link.closed or leader.is_silent)
            async with open_trio_background() as nursery:
                nursery.start_soon(self._find_successor, term)
                await link.changes.wait_until(lambda: link.closed or not leader.is_silent)

    async def _find_successor(self, term: int) -> None:
        while self.members and self._latest_term == term:
            try:
                await self._search(self.members[0], term + 1)
            except ActorError:
                await tick(_LONGEST_PAUSE_SECONDS)


class _Search:
    """Asks all the candidates at once, because a frozen one holds a handshake until its time is up."""

    def __init__(self, endpoint: "Endpoint", given: list[str], members: list[str], lowest_term: int) -> None:
        self._endpoint = endpoint
        self._given = given
        self._members = list(members)
        self._lowest_term = max(lowest_term, 1)
        self._began = trio.current_time()
        self._asked: list[str] = []
        self._outcomes: dict[str, ActorError | GroupView | None] = {}
        self._found: tuple[Address, GroupView | None] | None = None

    async def run(self) -> tuple[Address, GroupView | None]:
        async with open_nursery() as self._nursery:
            self._add([*self._given, *self._members])
            witness = self._endpoint.address.witness
            if self._members and witness is not None and witness.id is not None:
                # The witness may know of members that have joined since this process last heard.
                self._add([witness.url])
        if self._found is None:
            raise self._explain()
        return self._found

    def _add(self, urls: list[str] | tuple[str, ...]) -> None:
        for url in urls:
            if url not in self._asked:
                self._asked.append(url)
                self._nursery.start_soon(self._keep_asking, url)

    async def _keep_asking(self, url: str) -> None:
        while True:
            try:
                welcome = await self._endpoint.greet(url)
                if self._endpoint.leaders.is_outsider(url, welcome.group):
                    raise ActorUnreachable(url, False, _OUTSIDER)
            except ActorError as error:
                self._outcomes[url] = error
            else:
                view = self._outcomes[url] = welcome.group
                if url in self._given if view is None else view.term >= self._lowest_term:
                    self._found = self._found or (replace(welcome.sender, url=url), view)
                elif view is not None and view.id:
                    self._add(view.members)
            waited = trio.current_time() - self._began
            # While a member stands by, it or another is about to lead.
            has_hope = len(self._outcomes) < len(self._asked) or self._standby_reasons()
            if self._found or not has_hope or waited > self._endpoint.limits.handshake_timeout:
                self._nursery.cancel_scope.cancel()
            await trio.sleep(min(max(waited / 4, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))

    def _standby_reasons(self) -> list[str]:
        views = {url: each for url, each in self._outcomes.items() if isinstance(each, GroupView)}
        return [f"{url} {view.why_standing_by}" for url, view in views.items() if view.why_standing_by]

    def _explain(self) -> ActorError:
        errors = [each for each in self._outcomes.values() if isinstance(each, ActorError)]
        silent = [each for each in errors if isinstance(each, ActorUnreachable)]
        refusals = [each for each in errors if not isinstance(each, ActorUnreachable)]
        reasons = [f"{each.actor}: {each.reason}" for each in silent]
        reasons += [f"{url}: it does not answer" for url in self._asked if url not in self._outcomes]
        address = ",".join(self._given)
        if standing_by := self._standby_reasons():
            return NoLeader(address, False, "; ".join([*standing_by, *reasons, *map(str, refusals)]))
        # A stranger may have the port of a member that is down, which says nothing about the others.
        if refusals and not (self._members and reasons):
            return refusals[0]
        if len(self._asked) == 1 and errors:
            return errors[0]
        return ActorUnreachable(address, False, "; ".join(reasons) or "the process there is not a head")
