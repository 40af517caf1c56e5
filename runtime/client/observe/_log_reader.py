"""Reading logs from wherever in the cluster they are."""

from dataclasses import dataclass, field

import trio

import actors
from actors.wire import Address, Endpoint, open_nursery
from runtime.base.logs._lines import LineSplitter
from runtime.base.logs._query import matches
from runtime.services._membership import MembershipService
from runtime.services._observing import Chunk, LogKeeperService

POLL_SECONDS = 0.5
_MOST_LOGS = 256
_ANSWER_SECONDS = 10.0


@dataclass(frozen=True)
class Passage:
    """Consecutive lines of one log."""

    label: str
    lines: list[str]


@dataclass
class _Place:
    label: str
    offset: int
    first_end: int
    """Where the log ended when it was first seen."""
    splitter: LineSplitter = field(default_factory=LineSplitter)

    def passages(self, lines: list[str]) -> list[Passage]:
        return [Passage(self.label, lines)] if lines else []


class LogReader:
    """The logs that match `query`: an actor's name, class, label or id, a deployment, a node, or "head".

    Each `read` goes on where the last one ended, and takes in logs that have appeared since. The first
    begins with the last `lines` of each log, or with all that is kept if that is None. Of each
    machine's logs, the `most` that were written to last are read.
    """

    def __init__(
        self, endpoint: Endpoint, head: Address, query: str, lines: int | None = None, most: int = _MOST_LOGS
    ) -> None:
        self.more = True
        """Whether the last read left something that is already written."""
        self.has_backlog = True
        """The same for what was there when each log was first seen. Unlike `more`, this comes to an end."""
        self.unanswered: list[str] = []
        """The daemons that the last read could not reach."""
        self._endpoint = endpoint
        self._head = head
        self._query = query
        self._lines = lines
        self._most = most
        self._folders: dict[Address, str] = {}
        self._places: dict[str, dict[str, _Place]] = {}

    @property
    def found(self) -> int:
        """How many logs have matched so far."""
        return sum(map(len, self._places.values()))

    async def read(self) -> list[Passage]:
        """Whole lines, from the log that was written to longest ago to the latest."""
        daemons, query = await self._choose_daemons()
        answers: list[tuple[str, str | None, Chunk]] = []
        asked: set[str] = set()
        self.unanswered = []

        async def ask(daemon: Address) -> None:
            keeper = LogKeeperService.at(self._endpoint, daemon)
            try:
                with trio.fail_after(_ANSWER_SECONDS):
                    if daemon not in self._folders:
                        self._folders[daemon] = await keeper.identify_folder()
                    folder = self._folders[daemon]
                    if folder not in asked:
                        asked.add(folder)
                        places = self._places.get(folder)
                        offsets = {file: place.offset for file, place in (places or {}).items()}
                        lines = self._lines if places is None else None
                        chunks = await keeper.read(query, offsets, lines, self._most)
                        self._places.setdefault(folder, {})
                        answers.extend((folder, daemon.node, chunk) for chunk in chunks)
            except (trio.TooSlowError, actors.ActorDied, actors.ActorUnreachable):
                self.unanswered.append(f"node {daemon.node}" if daemon.node else "the head")

        async with open_nursery() as nursery:
            for daemon in daemons:
                nursery.start_soon(ask, daemon)
        self.more = self.has_backlog = False
        answers.sort(key=lambda answer: answer[2].modified)
        return [passage for answer in answers for passage in self._take(*answer)]

    def finish(self) -> list[Passage]:
        """The last lines that have no end yet."""
        places = (place for folder in self._places.values() for place in folder.values())
        return [passage for place in places for passage in place.passages(place.splitter.finish())]

    async def read_to_end(self) -> list[Passage]:
        passages = await self.read()
        while self.has_backlog:
            passages += await self.read()
        return passages + self.finish()

    async def _choose_daemons(self) -> tuple[list[Address], str]:
        membership = MembershipService.at(self._endpoint, self._head)
        nodes = [info.address for info, state in await membership.nodes() if state != "dead"]
        named = [each for each in nodes if matches(self._query, f"node {each.id}", str(each.id))]
        return (named, "node") if named else ([*nodes, self._head], self._query)

    def _take(self, folder: str, node: str | None, chunk: Chunk) -> list[Passage]:
        places = self._places[folder]
        # Every machine has logs with these labels.
        label = f"{chunk.label} {node}" if chunk.label == "node" else chunk.label
        label = f"Ingress({chunk.id[:6]})" if label == "Ingress" else label
        place = places.pop(chunk.file, None) or _Place(label, chunk.offset, chunk.end)
        places[chunk.file] = place
        # A crash loop makes new logs for as long as it is followed.
        if len(places) > 4 * self._most:
            del places[next(iter(places))]
        lines = []
        if chunk.offset > place.offset:
            lost = f"... {chunk.offset - place.offset} bytes were rotated away before they could be read"
            lines = [*place.splitter.finish(), lost]
        place.offset = chunk.offset + len(chunk.data)
        if chunk.data and place.offset < chunk.end:
            self.more = True
            self.has_backlog |= place.offset < place.first_end
        return place.passages(lines + place.splitter.feed(chunk.data))
