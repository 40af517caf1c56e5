"""Keys, and the shards that they fall into. Both are stored, so neither rule can change."""

import zlib

SHARDS = 256
"""Replicas own keys a shard at a time, so a deployment has no use for more replicas than this."""
MAX_KEY_BYTES = 1024


def shard_of(key: bytes) -> int:
    return zlib.crc32(key) % SHARDS


def encode_key(key: str, what: str = "key") -> bytes:
    """Return a key as it travels and is stored. Raises `ValueError` if it is empty or too long."""
    if not isinstance(key, str):
        raise TypeError(f"a {what} must be a string, not {key!r}")
    encoded = key.encode(errors="surrogatepass")
    if not 0 < len(encoded) <= MAX_KEY_BYTES:
        raise ValueError(
            f"a {what} must be 1 to {MAX_KEY_BYTES:,} bytes in UTF-8, and this is {len(encoded):,}"
        )
    return encoded


def decode_key(key: bytes) -> str:
    return key.decode(errors="surrogatepass")
