"""Reading logs from wherever in the cluster they are."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from typing import TypeAlias, TypeVar

import trio

import actors
from actors.basics import dataclass
from actors.wire import Address, Endpoint, open_nursery
from runtime.base.logs._lines import LineSplitter
from runtime.base.logs._query import ACCESS_LOG_LABEL, matches
from runtime.client.observe._log_folder import LogFolder
from runtime.services._membership import MembershipService
from runtime.services._observing import Chunk, Excerpt, LogKeeperService

T = TypeVar("T")

POLL_SECONDS = 0.5
_MAX_LOGS = 256
_ANSWER_SECONDS = 10.0

_Answer: TypeAlias = tuple[str, str | None, Chunk]
"""A chunk, after the folder and the node that it came from."""
_Question: TypeAlias = Callable[[LogKeeperService, str, str], Awaitable[list[T]]]
"""Takes a keeper, its folder and the query."""


@dataclass(frozen=True)
class Passage:
    """Consecutive lines of one log."""

    label: str
    lines: list[str]


@dataclass
class _Cursor:
    label: str
    offset: int
    first_end: int
    """Where the log ended when it was first seen."""
    splitter: LineSplitter = field(default_factory=LineSplitter)

    def passages(self, lines: list[str]) -> list[Passage]:
        return [Passage(self.label, lines)] if lines else []


class BaseLogReader(ABC):
    """Reads the logs that match `query`: an actor's name, class, label or id, a deployment, a node or "head".

    Each `read` continues where the last one ended, and includes logs that have appeared since. The first
    begins with the last `lines` of each log, or with the whole log if `lines` is None. On each machine, only
    the `most` logs that were written to last are read.
    """

    def __init__(self, query: str, lines: int | None, most: int) -> None:
        self.more = True
        """Whether the last read left data unread."""
        self.has_backlog = True
        """Like `more`, but it ignores data written since a log was first seen, so reading catches up."""
        self.unanswered: list[str] = []
        """The log keepers that the last read could not reach."""
        self._query = query
        self._lines = lines
        self._most = most
        self._cursors: dict[str, dict[str, _Cursor]] = {}

    @property
    def found(self) -> int:
        """How many logs have matched so far."""
        return sum(map(len, self._cursors.values()))

    async def read(self) -> list[Passage]:
        """Return the new whole lines of each log, ending with the log that was written to last."""
        answers = await self._collect()
        self.more = self.has_backlog = False
        answers.sort(key=lambda answer: answer[2].modified)
        return [passage for answer in answers for passage in self._take(*answer)]

    def finish(self) -> list[Passage]:
        """Return the last line of each log that does not end with a newline."""
        cursors = (cursor for folder in self._cursors.values() for cursor in folder.values())
        return [passage for cursor in cursors for passage in cursor.passages(cursor.splitter.finish())]

    async def read_to_end(self) -> list[Passage]:
        passages = await self.read()
        while self.has_backlog:
            passages += await self.read()
        return passages + self.finish()

    @abstractmethod
    async def _collect(self) -> list[_Answer]: ...

    async def _read_on(self, source: LogKeeperService | LogFolder, folder: str, query: str) -> list[Chunk]:
        cursors = self._cursors.get(folder)
        offsets = {file: cursor.offset for file, cursor in (cursors or {}).items()}
        chunks = await source.read(query, offsets, self._lines if cursors is None else None, self._most)
        self._cursors.setdefault(folder, {})
        return chunks

    def _take(self, folder: str, node: str | None, chunk: Chunk) -> list[Passage]:
        cursors = self._cursors[folder]
        label = _distinct_label(chunk.label, chunk.id, node)
        cursor = cursors.pop(chunk.file, None) or _Cursor(label, chunk.offset, chunk.end)
        cursors[chunk.file] = cursor
        # Forget the oldest log, because an actor in a crash loop makes new logs without end.
        if len(cursors) > 4 * self._most:
            del cursors[next(iter(cursors))]
        lines = []
        if chunk.offset > cursor.offset:
            lost = f"... {chunk.offset - cursor.offset} bytes were rotated away before they could be read"
            lines = [*cursor.splitter.finish(), lost]
        cursor.offset = chunk.offset + len(chunk.data)
        if chunk.data and cursor.offset < chunk.end:
            self.more = True
            self.has_backlog |= cursor.offset < cursor.first_end
        return cursor.passages(lines + cursor.splitter.feed(chunk.data))


class LocalLogReader(BaseLogReader):
    """Reads one folder of this machine, and needs no cluster."""

    def __init__(self, folder: Path, query: str, lines: int | None) -> None:
        super().__init__(query, lines, _MAX_LOGS)
        self._folder = LogFolder(folder)

    async def _collect(self) -> list[_Answer]:
        return [("", None, chunk) for chunk in await self._read_on(self._folder, "", self._query)]


class LogReader(BaseLogReader):
    """Reads from the log keepers of every machine."""

    def __init__(
        self, endpoint: Endpoint, head: Address, query: str, lines: int | None = None, most: int = _MAX_LOGS
    ) -> None:
        super().__init__(query, lines, most)
        self._endpoint = endpoint
        self._head = head

    async def search(self, terms: list[str], lines: int) -> list[Excerpt]:
        """Return the lines that have all the terms, ending with the log that was written to last."""
        return await self._excerpts(lambda keeper, _, query: keeper.search(query, terms, lines))

    async def find_failure(self, lines: int) -> list[Excerpt]:
        return await self._excerpts(lambda keeper, _, query: keeper.find_failure(query, lines))

    async def _excerpts(self, question: _Question[Excerpt]) -> list[Excerpt]:
        answers = sorted(await self._ask_keepers(question), key=lambda answer: answer[2].modified)
        return [replace(each, label=_distinct_label(each.label, each.id, node)) for _, node, each in answers]

    async def _collect(self) -> list[_Answer]:
        return await self._ask_keepers(self._read_on)

    async def _ask_keepers(self, question: _Question[T]) -> list[tuple[str, str | None, T]]:
        machines, query = await self._choose_daemons()
        answers: list[tuple[str, str | None, T]] = []
        asked: set[str] = set()
        self.unanswered = []

        async def ask(daemons: list[Address]) -> None:
            try:
                with trio.fail_after(_ANSWER_SECONDS):
                    keeper, folder = await self._find_keeper(daemons)
                    if folder not in asked:
                        asked.add(folder)
                        found = await question(keeper, folder, query)
                        answers.extend((folder, daemons[0].node, each) for each in found)
            # A node of an earlier release cannot search.
            except (trio.TooSlowError, actors.ActorDied, actors.ActorUnreachable, actors.UnknownMethod):
                owner = f"node {daemons[0].node}" if daemons[0].node else "the head"
                self.unanswered.append(f"the log keeper of {owner}")

        async with open_nursery() as nursery:
            for daemons in machines:
                nursery.start_soon(ask, daemons)
        return answers

    async def _choose_daemons(self) -> tuple[list[list[Address]], str]:
        """Return the daemons to ask, in groups that are known to share a folder, and the query for them."""
        membership = MembershipService.at(self._endpoint, self._head)
        nodes = [info for info, state in await membership.nodes() if state != "dead"]
        groups = {each.id: [each.address, *[self._head] * each.beside_head] for each in nodes}
        if named := [group for id, group in groups.items() if matches(self._query, f"node {id}", id)]:
            return named, "node"
        lone_head = [] if any(each.beside_head for each in nodes) else [[self._head]]
        return [*groups.values(), *lone_head], self._query

    async def _find_keeper(self, daemons: list[Address]) -> tuple[LogKeeperService, str]:
        """Return the first of these daemons' keepers to answer, and its folder. One may be restarting."""
        found: list[tuple[LogKeeperService, str]] = []

        async def identify(keeper: LogKeeperService) -> None:
            with suppress(actors.ActorDied, actors.ActorUnreachable):
                found.append((keeper, await keeper.identify_folder()))
                nursery.cancel_scope.cancel()

        async with open_nursery() as nursery:
            for daemon in daemons:
                nursery.start_soon(identify, LogKeeperService.at(self._endpoint, daemon))
        if not found:
            raise actors.ActorUnreachable("the log keeper", False)
        return found[0]


def _distinct_label(label: str, id: str, node: str | None) -> str:
    """Every machine has logs with some labels, so add something that tells those apart."""
    if label == "node" and node:
        return f"node {node}"
    return {"Ingress": f"Ingress({id[:6]})", ACCESS_LOG_LABEL: f"access {id}"}.get(label, label)
