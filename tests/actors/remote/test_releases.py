"""Peers of other releases. The bytes of 0.1.0 were recorded from it, with zeros for its random numbers."""

import hmac

import msgpack
import pytest
import trio
import trio.testing

import actors
from actors._transport import handshake, websocket
from actors._transport.websocket import open_websocket
from actors.wire import RELEASE, Address, Service
from tests.actors.calls.cast import Subject

FIRST_UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: PuG1nW3qoB/CZZWMT/bp0Q==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)
FIRST_HELLO = (
    b"\x82\xfe\x00\xe7\x00\x00\x00\x00\x01"
    + bytes(32)
    + b"\xb3\xcf\x07\x8eQq\xe3\x03\x17\r\x8b\xcd\x8bK\xd11"
    b"\x1b\x00\x1c'X\xdd}\xb8\xc6\ne-\x02\x08\xec\xb1\x93\xc7\x00\x0b\xbcactors.wire._handshake:Hello\x84"
    b"\xa6sender\x93\xc7\x00\x0b\xbeactors.wire._addresses:Address\x84\xa3url\xb4ws://127.0.0.1:39985\xa2id"
    b"\xb0dac8bc73fc997cab\xa4node\xc0\xa7witness\xc0\xa9recipient\xc0\xa7session\x00\xa7resumes\xc0"
)
FIRST_CHALLENGE = b"\x82!\x01" + bytes(32)
FIRST_TOKEN = "recorded"


@pytest.fixture
def dial_as_first_release(network, host, monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", bytes)

    async def dial():
        async with await network.endpoint.network.connect(host.endpoint.address.url) as stream:
            await stream.send_all(FIRST_UPGRADE + FIRST_HELLO)
            received = b"".join([data async for data in stream])
        await trio.testing.wait_all_tasks_blocked()  # It logs after it has hung up.
        frames = received.partition(b"\r\n\r\n")[2]
        assert frames.startswith(FIRST_CHALLENGE), "it would hang up on any other"
        return frames.removeprefix(FIRST_CHALLENGE)

    return dial


async def test_the_first_release_is_told_both_releases_and_logged_rarely(
    dial_as_first_release, host, clock, caplog
):
    host.endpoint.token = FIRST_TOKEN
    for _ in range(20):
        frame = await dial_as_first_release()
    proof, welcome = frame[4:36], frame[36:]
    assert proof == hmac.digest(FIRST_TOKEN.encode(), b"server" + bytes(64) + welcome, "sha256")
    # It quotes the name of a record whose class it does not know.
    tag, quoted, _ = msgpack.unpackb(welcome)
    assert tag.code == 11
    assert f"{RELEASE}, which the other end runs. This process runs trio-actors 0.1.0" in quoted
    [logged] = caplog.messages
    assert f"runs trio-actors 0.1.0 (protocol 1), which cannot work with the {RELEASE}" in logged
    await trio.sleep(600)
    await dial_as_first_release()
    assert caplog.messages == [logged] * 2


async def test_without_the_token_it_is_refused_as_ever(dial_as_first_release, clock, caplog):
    assert await dial_as_first_release() == b"\x82\x01\x00"
    assert not caplog.messages


@pytest.mark.parametrize(
    ("challenge", "named"),
    [
        (FIRST_CHALLENGE[2:], r"0.1.0 \(protocol 1\)"),
        (b"\2" + bytes(32), r"0.1.0 \(protocol 2\)"),
        (b"\x09" + bytes(32) + b"1.4.0rc1", r"1.4.0rc1 \(protocol 9\)"),
    ],
)
async def test_a_server_of_another_release_is_refused_at_once(network, clock, challenge, named):
    async def answer():
        async with open_websocket(await listener.accept(), None, float("inf")) as connection:
            await connection.send_message(challenge)
            await connection.receive_message()

    listener, url = await network.endpoint.network.listen("other", 1)
    message = f"{url} runs trio-actors {named}, which cannot work with the {RELEASE}"
    async with listener, trio.open_nursery() as nursery:
        for address, error in (
            (Address(url), actors.Unauthorized),
            (Address(url, "id"), actors.ActorUnreachable),
        ):
            nursery.start_soon(answer)
            with trio.fail_after(0.5), pytest.raises(error, match=message):
                await network.endpoint.service(Subject, Service(address, "subject")).add()


@pytest.mark.parametrize(("release", "named"), [("1.4.0", "1.4.0"), ("\x1b[2J", "of an unknown release")])
async def test_a_later_client_is_named_in_the_log(network, host, clock, caplog, monkeypatch, release, named):
    monkeypatch.setattr(websocket, "RELEASE", release)
    url, token = host.endpoint.address.url, host.endpoint.token
    async with open_websocket(await network.endpoint.network.connect(url), url, float("inf")) as connection:
        challenge = await connection.receive_message()
        assert challenge[33:] == RELEASE.encode()
        context = b"client" + challenge[1:33] + bytes(32)
        await connection.send_message(b"\x09" + bytes(32) + handshake._sign(token, context, b""))
        await trio.sleep(0.1)
    [logged] = caplog.messages
    assert f"runs trio-actors {named} (protocol 9), which cannot work with the {RELEASE}" in logged
