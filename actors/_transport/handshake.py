"""Each end proves that it holds the token, without sending it, before the other decodes anything.

    server: version, nonce
    client: version, nonce, proof, hello
    server: proof, welcome      (or one zero byte, to refuse)

A proof is an HMAC-SHA256, keyed by the token, of its sender's role, both nonces, under TLS the
fingerprint of the server's certificate, and what follows it.
"""

import hmac
import secrets
from dataclasses import dataclass
from typing import cast

from actors._base.addresses import Address
from actors._base.errors import EncodingError, Unauthorized
from actors._transport.frames import ConnectionBroken
from actors._transport.websocket import WebSocket
from actors._values.codec import ValueCodec

PROTOCOL_VERSION = 2
"""Raise it when a release changes the messages between our own actors, so that mixed releases are refused."""
_VERSION = bytes([PROTOCOL_VERSION])
_REFUSAL = b"\0"
_SIZE = 32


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

    members: tuple[str, ...]
    term: int
    """Above zero if this process is the leader."""
    why_standing_by: str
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
    if challenge[:1] != _VERSION or len(challenge) != 1 + _SIZE:
        raise ConnectionBroken(
            f"it does not speak protocol {PROTOCOL_VERSION}; run the same release on both ends"
        )
    nonce = secrets.token_bytes(_SIZE)
    context = challenge[1:] + nonce + websocket.fingerprint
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
        await self._websocket.send_message(_VERSION + self._context)
        frame = await self._websocket.receive_message()
        self._context += frame[1 : 1 + _SIZE] + self._websocket.fingerprint
        body = _verify(self._token, b"client" + self._context, frame[1 + _SIZE :])
        if body is None or frame[:1] != _VERSION:
            await self._websocket.send_message(_REFUSAL)
            raise ConnectionBroken("it did not prove the token")
        return cast(Hello, _decode(_HELLO, "hello", body))

    async def answer(self, welcome: Welcome) -> None:
        signed = _sign(self._token, b"server" + self._context, _WELCOME.encode(welcome))
        await self._websocket.send_message(signed)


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
