"""A site is all the actors of one process, or of one host in a simulated network."""

import logging
import random as randomness
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, cast

import trio

from actors._base.addresses import Service
from actors._base.bounded_dict import Recent
from actors._base.causes import Stalled
from actors._base.errors import EncodingError
from actors._base.limits import Limits
from actors._calls.any_loop import load_bridge
from actors._calls.calling import Target
from actors._calls.descriptions import Description
from actors._calls.portal import Portal
from actors._calls.refs import Ref
from actors._calls.scope import Scope, current_cell
from actors._local.loopback import Loopback

if TYPE_CHECKING:
    from actors._local.child import LocalRecord
    from actors._local.running_actor import Cell

logger = logging.getLogger("actors")


class HostScope(Scope, Protocol):
    """A `Scope` as the callee's side uses it: it also finds the actor that a message is for."""

    @property
    def site(self) -> "Site": ...
    def find_cell(self, actor: str) -> "Cell | None": ...


class HostEndpoint(Protocol):
    """An `Endpoint`, as its site uses it to send and restore refs."""

    target_kinds: dict[str, Callable[[Description], Target]]

    @property
    def registry(self) -> Service: ...


class Site:
    def __init__(
        self,
        *,
        node: str | None = None,
        limits: Limits | None = None,
        random: randomness.Random | None = None,
        on_stall: Callable[[Stalled], None] | None = None,
        threads: bool = True,
        portal: Portal | None = None,
    ) -> None:
        self.node = node
        self.limits = limits or Limits()
        self.random = random or randomness.Random()
        self.on_stall = on_stall
        self.threads = threads
        """If false, blocking methods run on the loop, so that a mock clock cannot jump while they do."""
        self.cells: dict[str, Cell] = {}
        self.records: dict[str, LocalRecord] = {}
        self.retired: Recent[str, LocalRecord] = Recent(1024)
        self.endpoints: dict[str, HostEndpoint] = {}
        self.unclaimed_errors = 0
        self.loopback = Loopback(self)
        self.portal = portal or Portal()

    @property
    def site(self) -> "Site":
        return self

    def new_id(self) -> str:
        return f"{self.random.getrandbits(64):016x}"

    def find_cell(self, actor: str) -> "Cell | None":
        return self.cells.get(actor)

    def find_record(self, actor: str) -> "LocalRecord | None":
        return self.records.get(actor) or self.retired.get(actor)

    def restore(self, description: list[Any], endpoint: HostEndpoint | None = None) -> Ref:
        """Rebuild a ref that arrived in a message: through `endpoint`, or else from this process."""
        found = Description.from_wire(description)
        record = self.find_record(found.id)
        if record is not None:
            return record.ref
        endpoint = endpoint or self.endpoints.get(found.via or "")
        if endpoint is None or found.home is None:
            raise EncodingError(f"the ref to {found.label} is no longer valid: its scope has ended")
        make_target = endpoint.target_kinds.get(found.kind)
        if make_target is None:
            raise EncodingError(f"the ref to {found.label} can be used only within its cluster")
        return Ref(make_target(found), found.class_name)

    def report_unclaimed(self, label: str, error: BaseException) -> None:
        self.unclaimed_errors += 1
        logger.error("%s failed with no caller waiting for it", label, exc_info=error)


_chosen_site: ContextVar[Site | None] = ContextVar("chosen_site", default=None)
_default_site: trio.lowlevel.RunVar[Site | None] = trio.lowlevel.RunVar("default_site", default=None)


def current_site() -> Site:
    site = _chosen_site.get() or _default_site.get()
    if site is None:
        set_default_site(site := Site())
    return site


def set_default_site(site: Site) -> None:
    _default_site.set(site)


def enclosing_cell() -> "Cell | None":
    """The actor that the running code belongs to."""
    return cast("Cell | None", current_cell.get())


def enclosing_site() -> Site | None:
    """The site of the actor or worker that this code runs for, on whichever thread or loop."""
    cell = enclosing_cell()
    return _chosen_site.get() if cell is None else cell.site


@contextmanager
def use_site(site: Site) -> Iterator[Site]:
    """Actors and endpoints opened in this block, and in tasks started from it, belong to `site`."""
    token = _chosen_site.set(site)
    try:
        yield site
    finally:
        _chosen_site.reset(token)


def count_unclaimed_errors() -> int:
    """How many handlers' errors this process has logged because no caller was left to get them."""
    if trio.lowlevel.in_trio_run():
        return current_site().unclaimed_errors
    return (enclosing_site() or load_bridge().background_site).unclaimed_errors
