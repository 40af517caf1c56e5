"""Putting off a caller's requests while the large replies to its earlier ones are still on their way."""

from collections.abc import Callable
from dataclasses import field
from functools import partial

from actors._base.quick_dataclass import dataclass
from actors._local.incoming import Incoming, Request
from actors._transport.messages import MAX_QUEUED_BYTES


@dataclass(slots=True)
class _Backlog:
    count: int = 0
    size: int = 0
    put_off: list[Request] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return self.count > 1 and self.size >= MAX_QUEUED_BYTES


class ReplyBacklogs:
    """A request that is put off holds no turn, so a slow reader holds up no other caller."""

    def __init__(self, resume: Callable[[list[Request]], None]) -> None:
        self._resume = resume
        self._backlogs: dict[Incoming, _Backlog] = {}

    def add(self, caller: Incoming, size: int) -> Callable[[], None]:
        """Count a reply, and return what to call once it has arrived or its link has closed."""
        backlog = self._backlogs.setdefault(caller, _Backlog())
        backlog.count += 1
        backlog.size += size
        return partial(self._remove, caller, size)

    def puts_off(self, request: Request) -> bool:
        backlog = self._backlogs.get(request.caller)
        if backlog is None or not backlog.is_full:
            return False
        backlog.put_off.append(request)
        return True

    def _remove(self, caller: Incoming, size: int) -> None:
        backlog = self._backlogs[caller]
        backlog.count -= 1
        backlog.size -= size
        if not backlog.count:
            del self._backlogs[caller]
        if backlog.put_off and not backlog.is_full:
            requests, backlog.put_off = backlog.put_off, []
            self._resume(requests)
