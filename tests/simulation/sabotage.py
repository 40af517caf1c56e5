"""Real mechanisms, broken on purpose, to show that the simulation notices."""

from unittest.mock import patch

from actors._transport.started_calls import StartedCallsSnapshot
from runtime.head.directory._directory import Directory
from runtime.head.scheduling._capacity import Capacity, Room
from runtime.head.scheduling._scheduler import Scheduler


def _started_calls():
    """A death notice says of every call that it never started."""
    return patch.object(StartedCallsSnapshot, "may_include", lambda *_: False)


def _reservations():
    """The scheduler does not take back the room of a worker that has died."""
    return patch.object(Scheduler, "_release", lambda *_: None)


def _ownership():
    """The head does not end what a dead worker or a lost client owned."""

    async def forget(directory, *_):
        pass

    return patch.multiple(Directory, _release_worker=forget, _release_when_gone=forget)


def _gangs():
    """A gang is placed without regard to what the others hold."""
    return patch.object(Capacity, "room", lambda node, *_: Room.of(node.resources, node.labels))


SABOTAGE = {
    "started_calls": _started_calls,
    "reservations": _reservations,
    "ownership": _ownership,
    "gangs": _gangs,
}
