"""Our frames are RFC 6455's: trio-websocket is at the other end."""

import os
import socket
from contextlib import asynccontextmanager
from itertools import pairwise
from random import Random

import pytest
import trio
import trio.testing
import trio_websocket
import websockets.protocol
from websockets.frames import Opcode
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage

import actors
from actors._transport.frames import Frames
from actors._transport.framing import ConnectionBroken, FrameParser, make_frame
from actors._transport.session import MAX_FRAME_SIZE
from actors._transport.websocket import open_websocket


def socket_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
    return [trio.SocketStream(trio.socket.from_stdlib_socket(end)) for end in ends]


@pytest.fixture(params=[socket_pair, trio.testing.memory_stream_pair], ids=["socket", "memory"])
def make_streams(request):
    return request.param


@asynccontextmanager
async def open_echo(make_streams, we_dial):
    """trio-websocket's end of a connection to ours, which echoes; and an event for our end's breaking."""
    ours, theirs = make_streams()
    broke = trio.Event()

    async def echo():
        with pytest.raises(ConnectionBroken):
            async with open_websocket(
                ours, "ws://localhost:1" if we_dial else None, float("inf")
            ) as websocket:
                frames = websocket.frames
                wake, woken = trio.open_memory_channel(100)

                def deliver():
                    while frames.messages:
                        frames.put(bytes(frames.messages.popleft()))
                    if frames.unsent:
                        wake.send_nowait(None)

                async def write():
                    async for _ in woken:
                        await frames.drain()

                async with actors.open_background() as writers:
                    writers.start_soon(write)
                    await frames.pump(deliver, None)
        broke.set()

    limit = {"max_message_size": MAX_FRAME_SIZE, "receive_buffer_size": 2**18}
    async with theirs, actors.open_background() as nursery:
        nursery.start_soon(echo)
        if we_dial:
            connection = await (await trio_websocket.wrap_server_stream(nursery, theirs, **limit)).accept()
        else:
            connection = await trio_websocket.wrap_client_stream(nursery, theirs, "localhost", "/", **limit)
        yield connection, broke


@pytest.mark.parametrize("we_dial", [True, False])
async def test_messages_of_every_length_class_pings_and_a_close(make_streams, we_dial):
    async with open_echo(make_streams, we_dial) as (connection, broke):
        for size in 0, 125, 126, 65535, 65536, MAX_FRAME_SIZE:
            await connection.send_message(message := os.urandom(size))
            assert await connection.get_message() == message
            await connection.ping()
        await connection.aclose()
        await broke.wait()


@pytest.mark.parametrize("message", ["text", bytes(MAX_FRAME_SIZE + 1)], ids=["text", "too large"])
async def test_what_no_peer_sends_breaks_the_connection(message):
    async with open_echo(trio.testing.memory_stream_pair, we_dial=False) as (connection, broke):
        await connection.send_message(message)
        await broke.wait()


def test_a_fragmented_message_that_arrives_byte_by_byte():
    peer = Connection(ConnectionType.CLIENT)
    data = peer.send(BytesMessage(b"one ", message_finished=False)) + peer.send(BytesMessage(b"message"))
    frames = Frames(trio.testing.memory_stream_pair()[0], we_dialled=False)
    for index in range(len(data)):
        assert not frames.messages
        frames.feed(data[index : index + 1])
    assert list(frames.messages) == [b"one message"]


def read_with_websockets(data):
    core = websockets.protocol.Protocol(websockets.protocol.SERVER, max_size=MAX_FRAME_SIZE)
    core.receive_data(data)
    whole, parts = [], b""
    for frame in core.events_received():
        if frame.opcode is Opcode.TEXT:
            return whole, True
        if frame.opcode in (Opcode.BINARY, Opcode.CONT):
            parts += frame.data
            if frame.fin:
                whole, parts = [*whole, parts], b""
    return whole, core.state is not websockets.protocol.OPEN


def test_the_parser_agrees_with_websockets_however_the_bytes_are_cut():
    random = Random(0)
    first_bytes = [0x82] * 12 + [0x02, 0x00, 0x80, 0x80, 0x89, 0x8A] * 2 + [0x81, 0x09, 0xC2, 0x83, 0x8B]
    endings = set()
    for _ in range(500):
        data = b"".join(
            make_frame(first, random.randbytes(random.choice([0, 1, 125, 126, 300])), random.random() < 0.98)
            for first in random.choices(first_bytes, k=4)
        )
        parser = FrameParser(is_client=False)
        for start, end in pairwise([0, *sorted(random.choices(range(len(data)), k=5)), len(data)]):
            parser.feed(memoryview(data)[start:end])
        assert (list(parser.messages), parser.failure is not None) == read_with_websockets(data)
        endings.add(parser.failure)
    assert len(endings) == 4
