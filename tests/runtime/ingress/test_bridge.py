"""The ingress's first attempt, which is made on asyncio."""

import asyncio
from types import SimpleNamespace

import pytest

import actors
from actors._calls.outgoing import Outgoing
from actors._transport.messages import RAISED
from actors.wire import CallChannel, CallerMethod, Limits, encode_error
from runtime.client.serving._handles import PassThrough
from runtime.ingress._bridge import Bridge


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
