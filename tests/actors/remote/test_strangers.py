"""What a connection can cost before it has proved the token."""

import tracemalloc
from contextlib import suppress

import msgpack
import pytest
import trio
import trio.testing

import actors
from actors._transport import handshake
from actors._transport.session import LinkSession
from actors._transport.websocket import MAX_UNAUTHENTICATED_BYTES, ConnectionBroken, open_websocket
from actors.wire import Service, open_endpoint
from tests.actors.calls.cast import Subject


def upgrade(*headers):
    return b"\r\n".join(
        [
            b"GET / HTTP/1.1",
            b"Upgrade: websocket",
            b"Connection: Upgrade",
            b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
            b"Sec-WebSocket-Version: 13",
            *headers,
            b"\r\n",
        ]
    )


@pytest.fixture
def dial(network, host):
    return lambda: network.endpoint.network.connect(host.endpoint.address.url)


async def wait_until_dropped(stream):
    with suppress(trio.BrokenResourceError):
        async for _ in stream:
            pass


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ([b"Host: localhost"], b"101"),
        ([b"Host: [::1]:7420"], b"101"),
        ([b"Host: rebound.example:7420"], b"403"),
        ([b"Host: 127.0.0.1.rebound.example"], b"403"),
        ([b"Host: ["], b"403"),
        ([b"Host: localhost", b"Origin: null"], b"403"),
    ],
)
async def test_foreign_host_or_origin_is_refused(dial, clock, headers, status):
    async with await dial() as stream:
        await stream.send_all(upgrade(*headers))
        assert (await stream.receive_some()).split()[1] == status


async def test_nothing_is_decoded_without_the_token(network, host, clock, monkeypatch):
    decoded = []
    real = type(handshake._HELLO).decode
    monkeypatch.setattr(type(handshake._HELLO), "decode", lambda *args: decoded.append(args) or real(*args))
    async with open_endpoint("another token", network=network.endpoint.network) as stranger:
        with pytest.raises(actors.Unauthorized):
            await stranger.identify(host.endpoint.address.url)
    assert not decoded
    await network.endpoint.identify(host.endpoint.address.url)
    assert decoded


@pytest.mark.parametrize(
    "flood",
    [
        b"\x82\xff" + (1024**2).to_bytes(8) + bytes(4 + MAX_UNAUTHENTICATED_BYTES),
        b"\x02\x80\0\0\0\0" + b"\x00\x80\0\0\0\0" * (MAX_UNAUTHENTICATED_BYTES // 6),
    ],
    ids=["a large frame", "empty fragments"],
)
async def test_stranger_who_says_too_much_is_dropped_at_once(dial, clock, flood):
    async with await dial() as stream:
        await stream.send_all(upgrade(b"Host: localhost"))
        await stream.receive_some()
        with trio.fail_after(0.1):
            await stream.send_all(flood)
            await wait_until_dropped(stream)


async def test_server_that_talks_for_ever_is_not_listened_to(clock):
    ours, theirs = trio.testing.memory_stream_pair()
    await theirs.send_all(b"HTTP/1.1 200 OK\r\n\r\n" + bytes(1024**2))
    read = []
    receive_some = ours.receive_stream.receive_some

    async def count(max_bytes):
        read.append(data := await receive_some(max_bytes))
        return data

    ours.receive_stream.receive_some = count
    with pytest.raises(ConnectionBroken):
        async with open_websocket(ours, "ws://somewhere:1", trio.current_time() + 5):
            pass
    assert sum(map(len, read)) == MAX_UNAUTHENTICATED_BYTES


async def test_idle_strangers_make_way_for_a_peer(network, host, probe, dial, clock, monkeypatch):
    monkeypatch.setattr("actors._transport.pending_handshakes._MAX_PENDING", 20)
    host.endpoint.publish("subject", await host.spawn(Subject, probe))
    strangers = [await dial() for _ in range(30)]
    with trio.fail_after(1):
        async with open_endpoint(network.endpoint.token, network=network.endpoint.network) as peer:
            assert await peer.service(Subject, Service(host.endpoint.address, "subject")).add() == 1
        for oldest in strangers[:10]:
            await wait_until_dropped(oldest)
    for each in strangers:
        await each.aclose()


def test_frame_of_nested_arrays_that_only_claim_to_be_long():
    frame = (b"\xdd" + (100_000).to_bytes(4)) * 500 + bytes(100_000)
    tracemalloc.start()
    try:
        with pytest.raises(msgpack.OutOfData):
            LinkSession().receive(frame, 2**20)
        assert tracemalloc.get_traced_memory()[1] < 10 * len(frame)
    finally:
        tracemalloc.stop()
