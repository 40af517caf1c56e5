"""Real mechanisms, broken on purpose, to show that the simulation notices."""

from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import ANY, AsyncMock, patch

import trio

from actors._transport.started_calls import StartedCallsSnapshot
from actors.wire import Endpoint, KeptReplies, current_turn
from runtime import StoreUnavailable
from runtime.head.directory._cluster_actor import ClusterActor
from runtime.head.directory._directory import Directory
from runtime.head.membership._membership import Membership
from runtime.head.scheduling._capacity import Capacity, Room
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._transactions import Transactions
from runtime.model import _jobs
from runtime.node._own_workers import IngressKeeper
from runtime.node._process import WorkerProcess
from runtime.node.envs import _launchers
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


def _adoption():
    """A new head does not take over the workers that run, and starts their actors afresh."""
    recover = ClusterActor.recover
    return patch.object(
        ClusterActor, "recover", lambda stored, head: recover(replace(stored, grant=None), head)
    )


def _grace():
    """A node kills a worker as soon as it has asked it to stop."""
    return patch.object(WorkerProcess, "_end_of_grace", lambda _: trio.current_time())


@contextmanager
def _drain():
    """A node that stops gives no notice, and does not wait for its requests."""
    with _grace(), patch.object(IngressKeeper, "_ask", AsyncMock()):
        yield


def _kept_replies():
    """A node does not hand over the replies that a dead worker had yet to send."""
    return patch.object(KeptReplies, "read", lambda _: KeptReplies())


def _withdrawal():
    """The head goes on serving while its tree restarts."""
    return patch.object(Endpoint, "withdraw", lambda *_: None)


def _environments():
    """A node starts every worker that has an environment from one fork server."""
    return patch.object(_launchers, "digest_of", lambda *_: "same")


def _exit_codes():
    """The head takes every exit of a job's command for a success."""
    note_exit = _jobs.note_exit
    return patch.object(_jobs, "note_exit", lambda record, _: note_exit(record, 0))


def _epoch():
    """The head's store takes a write of any epoch."""
    commit = Transactions._commit

    def commit_unfenced(transactions, *args):
        return commit(SimpleNamespace(epoch=ANY, _transact=transactions._transact), *args)

    return patch.object(Transactions, "_commit", commit_unfenced)


def _silence():
    """A new leader counts the time in which there was no leader against the nodes."""
    watch = Membership._watch

    async def blame_and_watch(membership):
        while not membership._endpoint.find_running_actor("membership"):  # noqa: ASYNC110
            await trio.sleep(0.001)
        for id in [id for id, member in membership._members.items() if member.info is None]:
            await membership._mark_dead(id, "it has been silent")
        await watch(membership)

    return patch.object(Membership, "_watch", blame_and_watch)


SABOTAGE = {
    "adoption": _adoption,
    "grace": _grace,
    "drain": _drain,
    "kept_replies": _kept_replies,
    "withdrawal": _withdrawal,
    "environments": _environments,
    "exit_codes": _exit_codes,
    "epoch": _epoch,
    "silence": _silence,
    "fence": _fence,
    "early_reply": _early_reply,
    "receipts": _receipts,
    "started_calls": _started_calls,
    "reservations": _reservations,
    "ownership": _ownership,
    "gangs": _gangs,
}
