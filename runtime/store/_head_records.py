"""The records in the head's store, and how each is encoded. A new field of one needs a default."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace

from actors import Cause
from actors.basics import dataclass
from actors.wire import ValueCodec
from runtime.model._gangs import ReservationSpec
from runtime.model._jobs import JobRecord
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec, Exit, Program
from runtime.model.serving._spec import DeploymentSpec
from runtime.services._observing import Event


@dataclass(frozen=True)
class StoredActor:
    spec: ActorSpec
    incarnation: int
    grant: Grant | None
    """Where the latest incarnation was placed, or None if it is known to be dead."""
    has_run: bool
    death: Cause | None = None
    """Why the latest incarnation died. While `grant` is set, this is about the incarnation before it."""
    ending: Cause | None = None
    """Why the actor must not be started again."""


@dataclass(frozen=True)
class EndedActor:
    """An actor that has ended for good."""

    spec: ActorSpec
    incarnation: int
    has_run: bool
    ending: Cause
    exit: Exit | None


@dataclass(frozen=True)
class StoredReservation:
    spec: ReservationSpec
    grants: list[Grant] | None
    """Where each slot is, or None while the reservation waits."""
    has_been_held: bool


ACTOR = ValueCodec(ActorSpec, "actor")
ENDED = ValueCodec(EndedActor, "ended actor")
RESERVATION = ValueCodec(StoredReservation, "reservation")
DEPLOYMENT = ValueCodec(DeploymentSpec, "deployment")
STATE = ValueCodec(dict[str, DeploymentSpec | tuple[str, ...] | str | int | float | None], "deployment")
JOB = ValueCodec(JobRecord, "job")
PLACE = ValueCodec(Grant | None, "place")
CAUSE = ValueCodec(Cause | None, "cause")
FILES = ValueCodec(dict[str, bytes], "files")


def without_contents(spec: ActorSpec) -> ActorSpec:
    """Drop what only a start needs. It may be of any size, and may have secrets."""
    program = replace(spec.program, arguments=None, env=None, snapshot=None, registered=None, digests=None)
    return replace(spec, program=program)


def encode_ended(ended: EndedActor) -> bytes:
    """The record has no variables, so it needs no encryption."""
    return ENDED.encode(replace(ended, spec=without_contents(ended.spec)))


def encode_event(event: Event) -> bytes:
    return json.dumps(asdict(event)).encode()


def decode_events(lines: Iterable[bytes]) -> list[Event]:
    """Events are only history, so one that cannot be read is left out."""
    events = []
    for line in lines:
        try:
            events.append(Event(**json.loads(line)))
        except (ValueError, TypeError):
            continue
    return events


def bundles_of(program: Program | None) -> str:
    return " ".join(program.bundles) if program else ""
