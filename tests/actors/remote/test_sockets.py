"""Endpoints on real loopback sockets, and what strangers and broken peers can do to them."""

import errno
import socket
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import msgpack
import outcome
import pytest
import trio
from websockets.frames import Frame, Opcode

import actors
from actors._transport.handshake import _VERSION, Hello, client_handshake
from actors._transport.messages import CALL_REQUEST, CHUNK, CHUNKS_END, RESULT, RING_ANSWER
from actors._transport.session import MAX_FRAME_SIZE
from actors._transport.websocket import ConnectionBroken, open_websocket
from actors.testing import Limits, check_leaks
from actors.wire import (
    ActorHost,
    Address,
    Service,
    listening_socket,
    open_endpoint,
    parse_url,
    use_actor_host,
)
from tests.actors.calls.cast import Subject

TOKEN = "a token that nobody could guess"
LIMITS = Limits(max_message_size=1024**2)
UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
GARBAGE = [b"", b"\x00\xff" * 100, b"GET / HT", b"GET / HTTP/1.1\r\nHost: here\r\n\r\n", b"A" * 200_000]


class Echo(Subject):
    async def zeros(self, size: int) -> bytes:
        return bytes(size)


async def serve(probe, task_status):
    with use_actor_host(ActorHost()):
        async with open_endpoint(TOKEN, limits=LIMITS) as endpoint, actors.open_supervisor() as supervisor:
            endpoint.publish("echo", await supervisor.spawn(Echo, probe, restart="temporary"))
            task_status.started(endpoint)
            await trio.sleep_forever()


@pytest.fixture
async def server(probe):
    async with check_leaks(), actors.open_background() as nursery:
        yield await nursery.start(serve, probe)


@asynccontextmanager
async def open_client(address, token=TOKEN, limits=LIMITS):
    async with open_endpoint(token, limits=limits) as client:
        yield client.service(Echo, Service(address, "echo"))


@pytest.fixture
async def bystander(server, probe):
    """A call that is under way throughout the test, and must come to no harm."""
    async with open_client(server.address) as echo, actors.open_background() as nursery:
        finished = trio.Event()

        async def call():
            await echo.hold()
            finished.set()

        nursery.start_soon(call)
        await probe.wait_for("call started")
        yield
        await probe.note("release call")
        await finished.wait()
        assert await echo.add() == 1


@asynccontextmanager
async def open_listener(handler):
    """Yields the URL of a TCP server."""

    async def handle(stream):
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await handler(stream)

    async with actors.open_background() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, handle, listeners)
        yield f"ws://127.0.0.1:{listeners[0].socket.getsockname()[1]}"


class Relay:
    def __init__(self, url):
        self.url = url
        self.seen = bytearray()
        self.discarding = False

    async def __call__(self, near):
        async with await trio.open_tcp_stream(*parse_url(self.url)) as far, trio.open_nursery() as nursery:
            nursery.start_soon(self._pump, near, far, nursery.cancel_scope)
            nursery.start_soon(self._pump, far, near, nursery.cancel_scope)

    async def _pump(self, source, sink, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                self.seen += data
                if not self.discarding:
                    await sink.send_all(data)
        scope.cancel()


async def read_until_dropped(stream):
    received = b""
    with trio.fail_after(4), suppress(trio.BrokenResourceError):
        async for data in stream:
            received += data
    return received


@asynccontextmanager
async def expect_to_be_dropped(server):
    """Yields a WebSocket to `server`, which must then hang up."""
    url = server.address.url
    with trio.fail_after(4), pytest.raises(ConnectionBroken):
        async with open_websocket(await server.network.connect(url), url, float("inf")) as websocket:
            yield websocket
            while True:
                await websocket.receive_message()


async def test_wrong_token_is_refused(server, bystander):
    async with open_client(Address(server.address.url), "another token") as echo:
        with pytest.raises(actors.Unauthorized, match="different token"):
            await echo.add()


async def test_server_that_cannot_prove_the_token_is_refused():
    async def impostor(stream):
        with suppress(ConnectionBroken):
            async with open_websocket(stream, None, float("inf")) as websocket:
                await websocket.send_message(_VERSION + bytes(32))
                # The best that it can do is to hand the client its own proof.
                await websocket.send_message((await websocket.receive_message())[33:])
                await websocket.receive_message()

    async with check_leaks(), open_listener(impostor) as url, open_client(Address(url)) as echo:
        with pytest.raises(actors.Unauthorized):
            await echo.add()


async def test_token_is_never_sent(server, monkeypatch):
    # With a mask of zeros, the client's frames can be read as they are.
    monkeypatch.setattr("actors._transport.framing._new_mask", bytes)
    relay = Relay(server.address.url)
    async with open_listener(relay) as url, open_client(Address(url)) as echo:
        await actors.tell(echo.keep, "in the clear")
        await echo.add()
    assert b"in the clear" in relay.seen
    assert TOKEN.encode() not in relay.seen


async def test_foreign_origin_is_refused(server, bystander):
    async with await server.network.connect(server.address.url) as stream:
        await stream.send_all(UPGRADE[:-2] + b"Origin: https://example.com\r\n\r\n")
        assert (await read_until_dropped(stream)).startswith(b"HTTP/1.1 403")


async def test_garbage_from_a_client(server, bystander, caplog):
    for garbage in [*GARBAGE, *(UPGRADE + garbage for garbage in GARBAGE)]:
        async with await server.network.connect(server.address.url) as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(garbage)
                await stream.send_eof()
            await read_until_dropped(stream)
    assert not caplog.records


@pytest.mark.parametrize("said", [b"", UPGRADE], ids=["before the upgrade", "after it"])
async def test_silent_client_is_dropped(server, bystander, said):
    server.limits = replace(LIMITS, handshake_timeout=0.1)
    async with await server.network.connect(server.address.url) as stream:
        await stream.send_all(said)
        assert len(await read_until_dropped(stream)) < 1000


@pytest.mark.parametrize(
    "answer",
    [
        *GARBAGE,
        b"HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\nno",
        b"HTTP/1.1 200 OK\r\n\r\nno end",
        b"HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nUpgrade: \xff\r\nConnection: \xff\r\n\r\n",
        None,
    ],
    ids=lambda answer: "silence" if answer is None else str(len(answer)),
)
async def test_garbage_from_a_server(answer):
    async def babble(stream):
        await stream.receive_some()
        if answer is None:
            await trio.sleep_forever()
        await stream.send_all(answer)

    limits = Limits(heartbeat_interval=0.02, unreachable_timeout=0.06, handshake_timeout=0.1)
    async with check_leaks(), open_listener(babble) as url, open_endpoint(TOKEN, limits=limits) as client:
        with pytest.raises(actors.ActorUnreachable):
            await client.identify(url)
        with pytest.raises(actors.ActorUnreachable, match="did not run"):
            await client.service(Echo, Service(Address(url, "someone"), "echo")).add()


async def send_any(websocket, message):
    if isinstance(message, str):
        websocket.frames.unsent += Frame(Opcode.TEXT, message.encode()).serialize(mask=True)
        await websocket.frames.drain()
    else:
        await websocket.send_message(message)


@pytest.mark.parametrize(
    "frame", [b"", "text", bytes(65), bytes(MAX_FRAME_SIZE + 1)], ids=["empty", "text", "zeros", "oversize"]
)
async def test_bad_frame_before_authentication(server, bystander, frame):
    async with expect_to_be_dropped(server) as websocket:
        await send_any(websocket, frame)


def frame_of(*messages):
    return msgpack.packb([1, 0, messages])


BAD_FRAMES = {
    "not msgpack": b"\xc1",
    "text": "text",
    "oversize": bytes(MAX_FRAME_SIZE + 1),
    "wrong shape": msgpack.packb({"a": 1}),
    "out of sequence": msgpack.packb([5, 0, []]),
    "unknown kind": frame_of([99, 1]),
    "negative kind": frame_of([-1, 1, "echo", "kept", [], 7, b"\x90"]),
    "too few fields": frame_of([CALL_REQUEST, 1]),
    "no payload": frame_of([CALL_REQUEST, 1, "echo", "kept", [], 7, None]),
    "no chain": frame_of([CALL_REQUEST, 1, "echo", "kept", None, 7, b"\x90"]),
    "no trace": frame_of([CALL_REQUEST, 1, "echo", "kept", [], None, b"\x90"]),
    "bad step": frame_of([CALL_REQUEST, 1, "echo", "kept", [["actor", 1, 2]], 0, b"\x90"]),
    "fractional id": frame_of([CALL_REQUEST, 1.5, "echo", "kept", [], 7, b"\x90"]),
    "repeated id": frame_of(*[[CALL_REQUEST, 1, "echo", "kept", [], 7, b"\x90"]] * 2),
    "reply to nothing": frame_of([RESULT, 1, 0, b""]),
    "chunk past its end": frame_of([CHUNK, 1, 2, b"abc"]),
    "chunk in no ring": frame_of([CHUNK, 1, 2, [0, 2]]),
    "answer to no offer": frame_of([RING_ANSWER, True]),
    "end of no transfer": frame_of([CHUNKS_END, 1, []]),
}


@pytest.mark.parametrize("name", BAD_FRAMES)
async def test_bad_frame_after_authentication(server, bystander, name):
    hello = Hello(Address("memory://nowhere", "broken peer"), server.address.id, session=1)
    async with expect_to_be_dropped(server) as websocket:
        await client_handshake(websocket, TOKEN, server.address.url, hello)
        await send_any(websocket, BAD_FRAMES[name])


async def test_relay_that_starts_discarding_bytes(server):
    limits = Limits(heartbeat_interval=0.1, silence_timeout=0.3, unreachable_timeout=1)
    server.limits = limits
    relay = Relay(server.address.url)
    async with open_listener(relay) as url, open_endpoint(TOKEN, limits=limits) as client:
        # Or the server would dial back, past the relay.
        client.address = replace(client.address, url="memory://nowhere")
        echo = client.service(Echo, Service(replace(server.address, url=url), "echo"))
        await echo.add()
        relay.discarding = True
        with trio.fail_after(10), pytest.raises(actors.ActorUnreachable) as caught:
            await echo.add()
    assert caught.value.may_have_run


async def test_message_over_the_limit_fails_only_its_call(server):
    async with open_client(server.address) as echo:
        with pytest.raises(actors.EncodingError, match="max_message_size"):
            await echo.echo(bytes(LIMITS.max_message_size))
        with pytest.raises(actors.EncodingError, match="max_message_size"):
            await echo.zeros(LIMITS.max_message_size)
        assert await echo.echo(fits := bytes(LIMITS.max_message_size - 100)) == fits


async def test_busy_port(server, bystander):
    with pytest.raises(OSError) as caught:
        async with open_endpoint(TOKEN, port=parse_url(server.address.url)[1]):
            pass
    assert caught.value.errno == errno.EADDRINUSE


async def test_endpoint_binds_to_loopback_and_needs_a_token(server):
    assert parse_url(server.address.url)[0] == "127.0.0.1"
    with pytest.raises(ValueError, match="token"):
        async with open_endpoint(""):
            pass


async def test_a_cancelled_connect_raises_a_plain_cancellation(server):
    # A listener whose backlog is full answers no more than a host behind a partition does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        with socket.create_connection(address), trio.move_on_after(0.05):
            result = await outcome.acapture(server.network.connect, f"ws://127.0.0.1:{address[1]}")
    assert type(result.error) is trio.Cancelled


@pytest.mark.parametrize(("addresses", "bound"), [(["::1"], "::1"), (["::1", "127.0.0.1"], "127.0.0.1")])
async def test_a_host_name_is_bound_in_a_family_that_it_has(monkeypatch, addresses, bound):
    resolve = socket.getaddrinfo

    def look_up(host, *arguments, **options):
        return [each for address in addresses for each in resolve(address, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    with listening_socket("head.example", 0) as listening:
        assert listening.getsockname()[0] == bound
