"""Tickets: what another process needs in order to open an endpoint like one of ours, and use our refs.

A pickled ref holds one. Pickles end up in files and logs, so the token in a ticket is encrypted with the key
that `multiprocessing` makes for each program and hands only to that program's child processes.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import lru_cache
from typing import TYPE_CHECKING, TypeAlias

from actors._base.quick_dataclass import dataclass

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    from actors._remote.endpoint import Endpoint

Opener: TypeAlias = Callable[[str], AbstractAsyncContextManager["Endpoint"]]
"""Opens an endpoint, given the token. It must pickle, and must not hold the token."""

_NONCE_BYTES = 12


@dataclass(frozen=True)
class Ticket:
    open: Opener
    issuer: str | None
    """The id of the endpoint that made the ticket."""
    fingerprint: bytes
    """The same for all endpoints that have one token."""
    sealed_token: bytes

    def unseal(self) -> str | None:
        """Return the token, or None if this process is not part of the program that made the ticket."""
        from cryptography.exceptions import InvalidTag

        nonce, sealed = self.sealed_token[:_NONCE_BYTES], self.sealed_token[_NONCE_BYTES:]
        try:
            return _cipher(_family_key()).decrypt(nonce, sealed, None).decode()
        except InvalidTag:
            return None


def ticket_of(endpoint: "Endpoint") -> Ticket:
    token = endpoint.token
    return Ticket(endpoint.reopen, endpoint.address.id, fingerprint_of(token), _seal(token, _family_key()))


@lru_cache(maxsize=16)
def fingerprint_of(token: str) -> bytes:
    # A slow hash, because a token that a person chose could otherwise be guessed from a pickle.
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"trio-actors ticket", 20_000, 8)


@lru_cache(maxsize=16)  # so that one ref always pickles to the same bytes
def _seal(token: str, key: bytes) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + _cipher(key).encrypt(nonce, token.encode(), None)


def _family_key() -> bytes:
    import multiprocessing

    return bytes(multiprocessing.current_process().authkey)


def _cipher(key: bytes) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(hashlib.sha256(b"trio-actors ticket" + key).digest())
