"""Gangs: slots that are reserved together, or not at all.

`Slot`, `GangShape` and `ReservationSpec` are stored, so a new field needs a default, and none can be renamed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

from actors.basics import dataclass
from actors.wire import Address
from runtime.base._public import public
from runtime.base._resources import Resources, show_resources
from runtime.model._needs import Labels, Needs, ResourceShape, check_labels, check_needs

GangPlacement: TypeAlias = Literal["spread", "pack", "separate", "together"]

MAX_SLOTS = 4096
MAX_KINDS = 32
"""The time to place a gang grows with the number of different sizes that its slots have."""
_KINDS_SHOWN = 4


@public
@dataclass(frozen=True)
class Slot:
    """One of the places that `Cluster.reserve` holds. Pass it as `slot=` to run an actor or tasks there.

    `reservation` is the id that the status shows, and `index` is the slot's position in it. A slot is plain
    data, so it can be sent to an actor or a task, which can start work in it.
    """

    reservation: str
    index: int
    resources: Resources = field(hash=False)

    def __str__(self) -> str:
        return f"slot {self.index} of {reservation_label(self.reservation)}"


@dataclass(frozen=True)
class GangShape:
    """What a reservation needs, in a hashable form. All gangs with the same shape fit the same nodes."""

    slots: tuple[ResourceShape, ...]
    placement: GangPlacement

    @cached_property
    def kinds(self) -> dict[ResourceShape, list[int]]:
        """The positions of the slots of each shape."""
        found = defaultdict(list)
        for index, shape in enumerate(self.slots):
            found[shape].append(index)
        return dict(found)

    @cached_property
    def total(self) -> ResourceShape:
        amounts: defaultdict[str, float] = defaultdict(float)
        for shape, indexes in self.kinds.items():
            for name, amount in shape.resources:
                amounts[name] = round(amounts[name] + amount * len(indexes), 4)
        return ResourceShape(tuple(sorted(amounts.items())), self.slots[0].labels)

    @property
    def pieces(self) -> list[ResourceShape]:
        """The different shapes that must each fit on a single node."""
        return [self.total] if self.placement == "together" else list(self.kinds)

    @cached_property
    def _hash(self) -> int:
        return hash((self.slots, self.placement))

    def __hash__(self) -> int:
        return self._hash  # The scheduler looks a waiting gang up at every change, however large it is.

    def __str__(self) -> str:
        where = {"separate": ", each on its own node", "together": ", all on one node"}
        labels = ", ".join(f"{name}={value}" for name, value in self.total.labels)
        slots = show_slots(dict(each.resources) for each in self.slots)
        return f"a gang of {slots}{where.get(self.placement, '')}{labels and f' (labelled {labels})'}"


Shape: TypeAlias = ResourceShape | GangShape


@dataclass(frozen=True)
class ReservationSpec:
    id: str
    gang: GangShape
    owner: str
    """The id of the client or worker whose end also ends the reservation."""
    owner_client: Address | None = None
    """The owner's address if it is a client, because the head must then watch its client lease."""
    console: Address | None = None
    wait_for_node: bool = False

    @property
    def slots(self) -> list[Slot]:
        return [Slot(self.id, index, dict(each.resources)) for index, each in enumerate(self.gang.slots)]


def reservation_label(id: str) -> str:
    return f"Reservation({id[:6]})"


def show_slots(slots: Iterable[Resources]) -> str:
    kinds = [f"{count} x ({text})" for text, count in Counter(map(show_resources, slots)).items()]
    return " and ".join(kinds[:_KINDS_SHOWN]) + (" and more" if len(kinds) > _KINDS_SHOWN else "")


def gang_of(slots: Iterable[Resources], labels: Labels, placement: GangPlacement) -> GangShape:
    return GangShape(tuple(Needs(each, labels).shape for each in slots), placement)


def check_gang(slots: object, labels: Mapping[str, str] | None, placement: GangPlacement) -> GangShape:
    if not isinstance(slots, Sequence) or not all(isinstance(each, Mapping) for each in slots):
        example = '[{"CPU": 1}] * 3'
        raise ValueError(
            f"reserve takes a list of each slot's resources, as in {example}, not {slots!r:.200}"
        )
    if not 1 <= len(slots) <= MAX_SLOTS:
        raise ValueError(f"a reservation has from 1 to {MAX_SLOTS} slots, not {len(slots)}")
    if placement not in get_args(GangPlacement):
        raise ValueError(f"placement must be 'spread', 'pack', 'separate' or 'together', not {placement!r}")
    checked = [check_needs({"resources": each}).resources for each in slots]
    gang = gang_of(checked, check_labels(labels), placement)
    if len(gang.kinds) > MAX_KINDS:
        raise ValueError(
            f"the slots of a reservation can have {MAX_KINDS} different sizes, not {len(gang.kinds)}"
        )
    return gang


def check_needs_or_slot(options: Any, known: Any, default: Resources | None = None) -> Needs:
    """Like `check_needs`, for work that may have the option `slot`. Such work gets all of its slot."""
    if (slot := options.get("slot")) is None:
        return check_needs(options, known, default)
    if not isinstance(slot, Slot):
        raise TypeError(f"slot must be one of the slots that cluster.reserve gives, not {slot!r:.200}")
    asked = check_needs(options, known)
    if asked.labels or "placement" in options:
        raise ValueError("a slot already has its node, so pass labels and placement to cluster.reserve")
    if not asked.shape.fits(slot.resources, {}):
        raise ValueError(
            f"{slot} has {show_resources(slot.resources)}, which is too little for {asked.shape}"
        )
    return Needs(slot.resources)
