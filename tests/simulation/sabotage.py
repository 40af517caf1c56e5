"""Real mechanisms, broken on purpose, to show that the simulation notices."""

from contextlib import suppress
from unittest.mock import patch

from actors._transport.started_calls import StartedCallsSnapshot
from actors.wire import current_turn
from runtime import StoreUnavailable
from runtime.head.directory._directory import Directory
from runtime.head.scheduling._capacity import Capacity, Room
from runtime.head.scheduling._scheduler import Scheduler
from runtime.store._exchange import _Exchange
from runtime.worker.keyed._batches import Batches
from runtime.worker.keyed._call import Call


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


def _fence():
    """The key store takes commits and loads from a replica that no longer owns their shard."""
    return patch.object(_Exchange, "_may_use", lambda *_: True)


def _early_reply():
    """A replica answers a turn while its commit is still on the way to the store."""
    commit = Batches.commit

    async def send_and_assume(batches, *args):
        async def send():
            with suppress(StoreUnavailable):
                await commit(batches, *args)

        current_turn.get().key.host.start_in_background(send)
        return "committed"

    return patch.object(Batches, "commit", send_and_assume)


def _receipts():
    """A replica does not look for a receipt of an earlier attempt."""
    return patch.object(Call, "receipt_ids", lambda _: [])


SABOTAGE = {
    "fence": _fence,
    "early_reply": _early_reply,
    "receipts": _receipts,
    "started_calls": _started_calls,
    "reservations": _reservations,
    "ownership": _ownership,
    "gangs": _gangs,
}
