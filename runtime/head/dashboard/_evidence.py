"""The links from a problem or an event to the pages that explain it. No I/O and no clock."""

from dataclasses import field

from actors.basics import dataclass
from runtime.services._observing import Event


@dataclass(frozen=True)
class Link:
    text: str
    page: str
    parameters: dict[str, str] = field(default_factory=dict)


def to_failure(log: str) -> Link:
    """A link to the last traceback or death in the logs that `log` names."""
    return Link("logs", "logs", {"of": log, "at": "failure"})


def to_events(subject: str) -> Link:
    return Link("events", "events", {"subject": subject})


def to_output(job: str) -> Link:
    return Link("output", "jobs", {"id": job})


def links_of(event: Event) -> list[Link]:
    """Link only to what exists. An actor whose environment failed to build, for one, has no log."""
    if event.log:
        return [to_failure(event.log)]
    if event.kind == "job":
        return [to_output(event.subject)]
    return [Link("nodes", "nodes")] if event.kind in ("node", "scaling") else []
