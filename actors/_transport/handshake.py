"""Each end proves that it holds the token, without sending it, before the other decodes anything.

    server: version, nonce, release
    client: version, nonce, proof, hello
    server: proof, welcome      (or one zero byte, to refuse)

A proof is an HMAC-SHA256, keyed by the token, of its sender's role, both nonces, under TLS the
fingerprint of the server's certificate, and what follows it.

The client names its release in the HTTP upgrade. Every release must keep that header, the first message, and
the second up to its proof, because those let any two releases name each other when their versions differ.
"""

import hmac
import re
import secrets
from contextlib import suppress
from typing import cast

import msgpack

from actors._base.addresses import Address
from actors._base.errors import EncodingError, Unauthorized, WrongRelease
from actors._base.quick_dataclass import dataclass
from actors._base.release import EARLIER_RELEASES, RELEASE
from actors._transport.framing import ConnectionBroken
from actors._transport.websocket import WebSocket
from actors._values.codec import ValueCodec
from actors._values.packing import TAG_MARKERS, Tag

PROTOCOL_VERSION = 3
"""Raise it when a release changes the messages between our own actors, so that mixed releases are refused."""
_VERSION = bytes([PROTOCOL_VERSION])
_REFUSAL = b"\0"
_SIZE = 32
_RELEASE_NAME = re.compile(rb"[0-9][0-9A-Za-z.+!-]{0,39}")
_FIRST_RELEASE = EARLIER_RELEASES[0]
_FIRST_VERSIONS = (b"\1", b"\2")
"""The first release speaks version 1. Builds from between it and the next release speak 2, under its name."""


@dataclass(frozen=True)
class Hello:
    """The client's half of the handshake."""

    sender: Address
    recipient: str | None = None
    """The id of the process that is wanted, or None just to ask who is there."""
    session: int = 0
    """The number of the sender's link. It rises with each link that the sender makes."""
    resumes: int | None = None
    """The recipient's session, if this link has been connected before."""


@dataclass(frozen=True)
class GroupView:
    """What a process knows of a group in which one member leads. See `actors._remote.leaders`."""

    id: str
    """Tells one group from another that has the same token. Empty if this process does not know it yet."""
    members: tuple[str, ...]
    term: int = 0
    """Above zero if this process is the leader."""
    why_standing_by: str = ""
    """Empty unless this process is a member that does not lead."""


@dataclass(frozen=True)
class Welcome:
    """The server's half of the handshake."""

    sender: Address
    session: int | None
    """The number of the server's link. None if it is the wrong process, or has given up on that link."""
    group: GroupView | None = None


_HELLO = ValueCodec(Hello, "hello")
_WELCOME = ValueCodec(Welcome, "welcome")


async def client_handshake(websocket: WebSocket, token: str, url: str, hello: Hello) -> Welcome:
    challenge = await websocket.receive_message()
    version, their_nonce, release = challenge[:1], challenge[1 : 1 + _SIZE], challenge[1 + _SIZE :]
    if version in _FIRST_VERSIONS and len(challenge) == 1 + _SIZE:
        release = _FIRST_RELEASE.encode()
    if len(their_nonce) != _SIZE or not (version == _VERSION or _RELEASE_NAME.fullmatch(release)):
        raise ConnectionBroken("it is not a process of trio-actors")
    nonce = secrets.token_bytes(_SIZE)
    context = their_nonce + nonce + websocket.fingerprint
    if version != _VERSION:
        # With this proof, the server knows that we are worth a line in its log.
        with suppress(ConnectionBroken):
            await websocket.send_message(_VERSION + nonce + _sign(token, b"client" + context, b""))
        raise _wrong_release(url, release, version)
    await websocket.send_message(_VERSION + nonce + _sign(token, b"client" + context, _HELLO.encode(hello)))
    body = _verify(token, b"server" + context, await websocket.receive_message())
    if body is None:
        raise Unauthorized(f"{url} holds a different token; use the one from the head's RUNTIME_HOME")
    return cast(Welcome, _decode(_WELCOME, "welcome", body))


class ServerHandshake:
    """The server's side of the handshake. Call `receive`, and then `answer`."""

    def __init__(self, websocket: WebSocket, token: str) -> None:
        self._websocket = websocket
        self._token = token
        self._context = secrets.token_bytes(_SIZE)

    async def receive(self) -> Hello:
        """Raises `WrongRelease` if the client holds the token and speaks another version."""
        release = self._websocket.client_release
        if release is None:
            # The first release would hang up on any other version, before we could tell it why.
            await self._websocket.send_message(_FIRST_VERSIONS[0] + self._context)
        else:
            await self._websocket.send_message(_VERSION + self._context + RELEASE.encode())
        frame = await self._websocket.receive_message()
        self._context += frame[1 : 1 + _SIZE] + self._websocket.fingerprint
        body = _verify(self._token, b"client" + self._context, frame[1 + _SIZE :])
        if body is None:
            await self._websocket.send_message(_REFUSAL)
            raise ConnectionBroken("it did not prove the token")
        if release is None:
            await self._send_signed(_advice_for_first_release())
            raise _wrong_release(self._websocket.peer_host, _FIRST_RELEASE.encode(), frame[:1])
        if frame[:1] != _VERSION:
            raise _wrong_release(self._websocket.peer_host, release, frame[:1])
        return cast(Hello, _decode(_HELLO, "hello", body))

    async def answer(self, welcome: Welcome) -> None:
        await self._send_signed(_WELCOME.encode(welcome))

    async def _send_signed(self, body: bytes) -> None:
        await self._websocket.send_message(_sign(self._token, b"server" + self._context, body))


def _wrong_release(peer: str, release: bytes, version: bytes) -> WrongRelease:
    name = release.decode() if _RELEASE_NAME.fullmatch(release) else "of an unknown release"
    return WrongRelease(
        f"{peer} runs trio-actors {name} (protocol {version[0]}), which cannot work with the {RELEASE} "
        f"(protocol {PROTOCOL_VERSION}) of this process; install the same release on both"
    )


def _advice_for_first_release() -> bytes:
    """Make a welcome that the first release shows to its user. It has no message for a refusal.

    It does quote the name of a class that it does not know, after the words "the receiver has not imported".
    """
    name = (
        f"trio-actors {RELEASE}, which the other end runs. This process runs trio-actors {_FIRST_RELEASE}, "
        "and the two cannot work together. Install the same release on both, and ignore the advice after this"
    )
    return cast(bytes, msgpack.packb([TAG_MARKERS[Tag.RECORD], name, {}]))


def _decode(codec: ValueCodec, what: str, body: bytes) -> object:
    try:
        return codec.decode(body)
    except EncodingError as error:
        raise ConnectionBroken(f"its {what} is malformed: {error}") from None


def _sign(token: str, context: bytes, body: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), context + body, "sha256") + body


def _verify(token: str, context: bytes, signed: bytes) -> bytes | None:
    body = signed[_SIZE:]
    return body if hmac.compare_digest(signed, _sign(token, context, body)) else None
