"""The ingress's first attempt, which is made on asyncio."""

import asyncio
from types import SimpleNamespace

import pytest
import trio

import actors
from actors import wire
from actors._calls.outgoing import Outgoing
from actors._calls.scope import current_actor
from actors._transport import messages
from actors._transport.messages import RAISED
from actors.basics import Limits
from actors.wire import CallChannel, CallerMethod, encode_error
from runtime.client.serving._handles import PassThrough
from runtime.ingress._bridge import Bridge, run_in_asyncio
from runtime.worker._guest import run_as_guest


def test_an_error_is_reported_if_its_client_leaves_before_trio_has_looked_at_it():
    reported, handed_over = [], asyncio.Event()
    actor_host = SimpleNamespace(report_unclaimed=lambda _, error: reported.append(error))
    scope = SimpleNamespace(actor_host=actor_host, limits=Limits())
    outgoing = Outgoing(SimpleNamespace(send=lambda *_: None), scope)
    handle = SimpleNamespace(
        scope=scope, label="shop", sent_key=None, ready=lambda: CallChannel(outgoing, "id", "shop", 1)
    )

    async def main():
        bridge = Bridge(SimpleNamespace(start_soon=lambda *_: handed_over.set()))
        request = asyncio.create_task(bridge.call(handle, CallerMethod("add", PassThrough()), b""))
        await asyncio.sleep(0)
        outgoing.receive((RAISED, 1, 0, encode_error(KeyError("lost"), None)))
        await handed_over.wait()
        request.cancel()
        with pytest.raises(asyncio.CancelledError):
            await request

    asyncio.run(main())
    [error] = reported
    assert isinstance(error, actors.RemoteError) and isinstance(error, KeyError)


def test_a_replica_holds_only_so_many_bytes_of_requests(monkeypatch):
    monkeypatch.setattr(messages, "MAX_QUEUED_BYTES", 500_000)
    loads = []

    class Sink(actors.Actor):
        async def take(self, data: bytes) -> None:
            await trio.lowlevel.checkpoint()
            loads.append(current_actor.get().mailbox.load)

    async def main():
        async with actors.open_supervisor() as supervisor, trio.open_nursery() as nursery:
            bridge, sink = Bridge(nursery), await supervisor.spawn(Sink)
            await sink.take(b"")
            target, codec = wire.target_of(sink), wire.interface_of(Sink).method("take").codec
            payload = codec.encode_arguments((bytes(100_000),), {}, target.scope)
            calls = [bridge.call(target, CallerMethod("take", PassThrough()), payload) for _ in range(30)]
            await run_in_asyncio(asyncio.wait([asyncio.ensure_future(each) for each in calls]))
            assert target.ready().waiting == 0

    run_as_guest(main)
    assert (len(loads), max(loads)) == (31, 5)
