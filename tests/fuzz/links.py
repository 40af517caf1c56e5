"""Targets for the handshake, frames and envelopes. All traffic stays in memory, on the mock clock."""

import logging
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from random import Random

import msgpack
import trio
import trio.testing
from websockets.frames import BINARY, CLOSE, CONT, PING, Frame

import actors
from actors._calls.descriptions import DESCRIPTION_CODEC
from actors._transport import messages as kinds
from actors._transport.frames import Frames
from actors._transport.framing import ConnectionBroken
from actors._transport.handshake import (
    _HELLO,
    _VERSION,
    _WELCOME,
    Hello,
    ServerHandshake,
    Welcome,
    _sign,
    client_handshake,
)
from actors._transport.session import LinkSession
from actors._transport.websocket import open_websocket
from actors._values.packing import TAG_MARKERS, Tag, pack_tree, set_aside
from actors._values.payloads import size_of
from actors.basics import Limits
from actors.testing._fabric import Fabric, HostNetwork
from actors.wire import (
    ActorHost,
    Address,
    DeathNotice,
    Description,
    Location,
    Service,
    StartedCallsSnapshot,
    ValueCodec,
    encode_error,
    open_endpoint,
    use_actor_host,
)
from tests.actors.remote.test_strangers import upgrade

_TOKEN = "token"
_LIMITS = Limits(unreachable_timeout=2, restart_timeout=3, max_message_size=1000)
_PEER = Address("ws://peer:1", "peer", "node", Address("ws://witness:1", "witness"))


class Subject(actors.Actor, concurrency=2):
    async def add(self, by: int = 1) -> int:
        await trio.sleep(0.01)
        return by

    async def echo(self, value: "Subject | bytes") -> "Subject | bytes":
        return value

    @actors.stream
    async def count(self) -> AsyncIterator[int]:
        for number in range(40):
            yield number

    @actors.batched()
    async def double(self, numbers: list[int]) -> list[int]:
        return [2 * each for each in numbers]


def _run(main, *args):
    trio.run(main, *args, clock=trio.testing.MockClock(autojump_threshold=0))


@contextmanager
def _catch_log():
    records = []
    logger = logging.getLogger("actors")
    # Returning None keeps each from being printed.
    logger.addFilter(keep := lambda record: records.append(record) if record.levelno > logging.INFO else None)
    try:
        yield records
    finally:
        logger.removeFilter(keep)


@asynccontextmanager
async def _open_victim():
    """An endpoint, and the network as its peer sees it. Its actor must come to no harm."""
    fabric = Fabric()
    with use_actor_host(ActorHost(limits=_LIMITS, random=Random(0))):
        async with (
            open_endpoint(_TOKEN, network=HostNetwork(fabric, "victim"), id="victim") as endpoint,
            actors.open_supervisor() as supervisor,
        ):
            endpoint.publish("subject", subject := await supervisor.spawn(Subject, restart="temporary"))
            with trio.fail_after(60):
                yield endpoint, HostNetwork(fabric, "peer")
                assert await subject.add(7) == 7


def handshake(data):
    """Either end hears raw bytes, or a signed body. It refuses quietly, and only a proof gets a link."""
    mode, data = int.from_bytes(data[:1]) % 4, data[1:]
    with _catch_log() as logged:
        _run((_raw_to_listener, _hello_to_listener, _raw_to_dialler, _welcome_to_dialler)[mode], data)
    assert not logged, logged[0].getMessage()


async def _raw_to_listener(data):
    async with _open_victim() as (endpoint, network), await network.connect(endpoint.address.url) as stream:
        await stream.send_all(data)
        with trio.fail_after(_LIMITS.handshake_timeout + 0.1):
            async for _ in stream:
                assert not endpoint._reconnectors


async def _hello_to_listener(body):
    async with _open_victim() as (endpoint, network):
        url = endpoint.address.url
        with suppress(ConnectionBroken):
            async with open_websocket(await network.connect(url), url, math.inf) as websocket:
                nonces = (await websocket.receive_message())[1:33] + bytes(32)
                await websocket.send_message(_VERSION + bytes(32) + _sign(_TOKEN, b"client" + nonces, body))
                await websocket.receive_message()
        await trio.sleep(_LIMITS.unreachable_timeout + 0.5)  # in which it dials the address that it was told


async def _be_dialled(answer):
    """Whether the victim accepts what `answer` does with its connection."""

    async def listen():
        async with await listener.accept() as stream:
            with suppress(ConnectionBroken):
                await answer(stream)

    async with _open_victim() as (endpoint, network), actors.open_background() as nursery:
        listener, url = await network.listen("peer", 1)
        nursery.start_soon(listen)
        try:
            return bool(await endpoint.identify(url))
        except (actors.ActorUnreachable, actors.Unauthorized):
            return False


async def _raw_to_dialler(data):
    async def before_the_upgrade(stream):
        await stream.send_all(data)
        await trio.sleep_forever()

    async def after_it(stream):
        async with open_websocket(stream, None, math.inf):
            await before_the_upgrade(stream)

    assert not await _be_dialled(before_the_upgrade if data.startswith(b"H") else after_it)


async def _welcome_to_dialler(body):
    async def answer(stream):
        async with open_websocket(stream, None, math.inf) as websocket:
            await (greeting := ServerHandshake(websocket, _TOKEN)).receive()
            await websocket.send_message(_sign(_TOKEN, b"server" + greeting._context, body))

    await _be_dialled(answer)


def _masked(frame):
    """With a mask of zeros, under which a change to one byte of the input is a change to one of the data."""
    plain = frame.serialize(mask=False)
    header = plain[: len(plain) - len(frame.data)]
    return bytes([header[0], header[1] | 0x80]) + header[2:] + bytes(4) + frame.data


def handshake_seeds():
    hello = _HELLO.encode(Hello(_PEER, "victim", 1))
    yield b"\0" + upgrade(b"Host: localhost") + _masked(Frame(BINARY, _VERSION + bytes(64) + hello))
    yield b"\0" + upgrade(b"Host: [::1]:1", b"Origin: null", b"Sec-WebSocket-Extensions: permessage-deflate")
    yield b"\1" + hello
    yield b"\1" + _HELLO.encode(Hello(replace(_PEER, id=None), None, 2, 1))
    yield b"\2HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n"
    yield b"\2HTTP/1.1 403 No\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n"
    yield b"\2" + b"".join(
        Frame(BINARY, each).serialize(mask=False) for each in (_VERSION + bytes(32), bytes(40))
    )
    yield b"\3" + _WELCOME.encode(Welcome(_PEER, 1))


def frame(data):
    """Bytes give the same messages however they are split, or only `Broken`, and none over the limit."""
    cut, data = int.from_bytes(data[:1]), data[1:]
    messages = _read_frames([data])
    assert messages == _read_frames([data[:cut], data[cut:]])
    session = LinkSession()
    session.put((kinds.CALL_REQUEST, 1, "actor", "method", [], 0, b""), None)
    session.next_frame()
    for each in messages:
        try:
            whole = session.receive(each, _LIMITS.max_message_size)
        except MemoryError:
            raise
        except Exception:  # which costs the peer its link
            break
        parcels = [message[-1] for message in whole if isinstance(message[-1], bytes)]
        assert all(size_of(parcel) <= max(len(each), _LIMITS.max_message_size) for parcel in parcels)
        msgpack.unpackb(session.next_frame())
    session.close()


def _read_frames(pieces):
    frames = Frames(None, we_dialled=True)
    with suppress(ConnectionBroken):
        for piece in filter(None, pieces):
            frames.feed(piece)
            frames.check_open()
    return list(frames.messages)


def frame_seeds():
    for conversation in _CONVERSATIONS:
        packed = msgpack.packb([1, 0, conversation])
        frames = Frame(BINARY, packed[:5], fin=False), Frame(PING, b"a"), Frame(CONT, packed[5:])
        for each in [Frame(BINARY, packed)], [*frames, Frame(BINARY, b"\x93\0\1\x90"), Frame(CLOSE, b"")]:
            yield b"\x09" + b"".join(one.serialize(mask=False) for one in each)


def envelope(data):
    """A peer that has the token sends these messages. Our calls to it end, and nothing else suffers."""
    try:
        msgpack.unpackb(data)
    except ValueError:
        return  # `frame` tries these, and is much faster.
    with _catch_log():
        _run(_converse, data)


async def _converse(data):
    async def call():
        with suppress(actors.ActorError):
            assert type(await peer.add()) is int

    async def stream():
        with suppress(actors.ActorError):
            async with peer.count() as items:
                async for item in items:
                    assert type(item) is int

    async with _open_victim() as (endpoint, network), trio.open_nursery() as nursery:
        url, address = endpoint.address.url, replace(_PEER, witness=None)
        with suppress(ConnectionBroken):
            async with open_websocket(await network.connect(url), url, math.inf) as websocket:
                await client_handshake(websocket, _TOKEN, url, Hello(address, "victim", 1))
                peer = endpoint.service(Subject, Service(address, "subject"))
                for task in call, stream:
                    nursery.start_soon(task)
                    await trio.sleep(0.01)
                await websocket.send_message(b"\x93\x01\x00" + data)
                await trio.sleep(0.1)


def envelope_seeds():
    return map(msgpack.packb, _CONVERSATIONS)


_CHAIN = [["actor", 1, "Actor.method"]]
_NOTICE = ValueCodec(DeathNotice).encode(
    DeathNotice(actors.ProcessExited(), StartedCallsSnapshot({1: 1}, True))
)
_HINT = Location(_PEER, 1, 1, "node", 8)
_REF = DESCRIPTION_CODEC.encode(
    Description("actor", "id", "Subject", f"{__name__}:Subject", Service(_PEER, "registry"), _HINT)
)
_CONVERSATIONS = [
    [[kinds.CALL_REQUEST, 1, "subject", "echo", [], 1, pack_tree([[TAG_MARKERS[Tag.REF], _REF]])]],
    [[kinds.CALL_REQUEST, 1, "subject", "add", _CHAIN, 1, b"\x91\x01"], [kinds.CANCEL, 1]],
    [
        [kinds.TELL_REQUEST, 1, "subject", "add", [], "id", b"\x90"],
        [kinds.CALL_REQUEST, 2, "nobody", "add", [], 1, b"\x90"],
    ],
    [[kinds.CALL_REQUEST, id, "subject", "double", _CHAIN, id, b"\x91\x01"] for id in (1, 2)],
    [[kinds.STREAM_REQUEST, 1, "subject", "count", _CHAIN, 1, b"\x90"], [kinds.CREDIT, 1, 16]],
    [[kinds.RESULT, 1, 0, b"\x01"], [kinds.ITEM, 2, 0, b"\x01"], [kinds.RESULT, 2, 0, b""]],
    [
        [kinds.RAISED, 1, 0, encode_error(KeyError("key"), None)],
        [kinds.FAILED, 2, 0, encode_error(actors.Overloaded("busy"), None)],
    ],
    [
        [kinds.CHUNK, 1, 7, b"\x91"],
        [kinds.CHUNK, 2, 1, b"a"],
        [kinds.CHUNK, 1, 7, pack_tree(set_aside(b"b", []))],
        [kinds.CHUNK, 1, 1, b"b"],
        [kinds.CHUNKS_DROPPED, 2],
        [kinds.CHUNKS_END, 1, [kinds.CALL_REQUEST, 1, "subject", "echo", [], 1]],
    ],
    [[kinds.RING_OFFER, 0, 0, bytes(16)], [kinds.RING_ANSWER, False]],
    [[kinds.GOODBYE, 0, _NOTICE]],
]
