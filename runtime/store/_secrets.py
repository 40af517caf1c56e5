"""Encrypting the records of the head's store that have the values of environment variables.

The key is derived from the cluster's token, which all heads share. Other records stay plain, so a store with
no such values opens with any token, and its head never imports `cryptography`.

An encrypted record is a byte that no plain record starts with, the key's id, a nonce and the AES-GCM text.
"""

import hashlib
import hmac
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from runtime.base._home import Home
from runtime.base._secrets import PREVIOUS_TOKEN_VARIABLE
from runtime.base._settings import ConfigError
from runtime.model._specs import Program
from runtime.store._sql import Transaction

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_MARK = b"\xc1"
_PREFIX_BYTES = 9
_HEADER_BYTES = _PREFIX_BYTES + 12
_ENCRYPTED_COLUMNS = (
    ("head_specs", "record"),
    ("head_deployments", "record"),
    ("head_deployments", "state"),
    ("head_earlier_versions", "record"),
    ("head_jobs", "record"),
)


class UnknownKey(ConfigError):
    def __init__(self) -> None:
        super().__init__(
            "The head's store has env_vars that were encrypted with another token; start with that token, or "
            f"set {PREVIOUS_TOKEN_VARIABLE} to it for one start. If it is lost, use an empty store and "
            "deploy again."
        )


def key_from(token: str) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), b"trio-actors store", "sha256")


class Keyring:
    """Encrypts with `key`, and decrypts with that or any earlier one."""

    def __init__(self, key: bytes, earlier: Iterable[bytes] = ()) -> None:
        self._prefix = _prefix_of(key)
        self._keys = {_prefix_of(each): each for each in (*earlier, key)}

    def protect(self, record: bytes, program: Program | None) -> bytes:
        """Encrypt `record` if `program`, which it holds, has secrets."""
        return self._encrypt(record) if program is not None and _has_secrets(program) else record

    def reveal(self, record: bytes) -> bytes:
        if record[:1] != _MARK:
            return record
        from cryptography.exceptions import InvalidTag

        if len(record) <= _HEADER_BYTES:
            raise ValueError("a record is cut short")
        try:
            cipher = self._cipher(record[:_PREFIX_BYTES])
            return cipher.decrypt(record[_PREFIX_BYTES:_HEADER_BYTES], record[_HEADER_BYTES:], None)
        except InvalidTag:
            raise ValueError("an encrypted record has been changed") from None

    def can_read(self, transaction: Transaction) -> bool:
        prefixes = (
            f"SELECT DISTINCT substr({{1}}, 1, {_PREFIX_BYTES}) FROM {{0}} WHERE substr({{1}}, 1, 1) = ?"
        )
        found = [transaction.run(prefixes.format(*each), _MARK) for each in _ENCRYPTED_COLUMNS]
        return all(prefix in self._keys for rows in found for (prefix,) in rows())

    def encrypt_again(self, transaction: Transaction) -> None:
        """Move every record from an earlier key to the current one. Raises `UnknownKey`."""
        if not self.can_read(transaction):
            raise UnknownKey
        for table, column in _ENCRYPTED_COLUMNS:
            old = f"substr({column}, 1, 1) = ? AND substr({column}, 1, {_PREFIX_BYTES}) <> ?"
            query = f"SELECT key, {column} FROM {table} WHERE {old}"
            for key, record in transaction.run(query, _MARK, self._prefix)():
                # With its nonce, the header tells apart the rows that share a key.
                transaction.run(
                    f"UPDATE {table} SET {column} = ? "
                    f"WHERE key = ? AND substr({column}, 1, {_HEADER_BYTES}) = ?",
                    self._encrypt(self.reveal(record)),
                    key,
                    record[:_HEADER_BYTES],
                )

    def _encrypt(self, record: bytes) -> bytes:
        nonce = os.urandom(_HEADER_BYTES - _PREFIX_BYTES)
        return self._prefix + nonce + self._cipher(self._prefix).encrypt(nonce, record, None)

    def _cipher(self, prefix: bytes) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        if prefix not in self._keys:
            raise UnknownKey
        return AESGCM(self._keys[prefix])


def keyring_of(home: Home, token: str) -> Keyring:
    """The home remembers the key of every token that it has had, so changing the token loses nothing."""
    key, known = key_from(token), [bytes.fromhex(each) for each in home.store_keys()]
    if key not in known:
        home.set_store_keys([each.hex() for each in (*known, key)])
    if previous := os.environ.get(PREVIOUS_TOKEN_VARIABLE, "").strip():
        known.append(key_from(previous))
    return Keyring(key, known)


def _prefix_of(key: bytes) -> bytes:
    return _MARK + hashlib.sha256(key).digest()[: _PREFIX_BYTES - 1]


def _has_secrets(program: Program) -> bool:
    """The lines of a requirements file count too, as an index's URL may have a password."""
    env, snapshot = program.env, program.snapshot
    if snapshot is not None and snapshot.variables:
        return True
    if env is None or env.packages is None:
        return env is not None and bool(env.variables)
    lines = *env.packages.requirements, *env.packages.constraints
    return bool(env.variables or env.packages.variables or env.packages.secrets) or any(
        "://" in line for line in lines
    )
