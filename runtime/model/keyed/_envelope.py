"""What a call to a keyed actor carries besides its arguments, and the errors of a caller's own making."""

from inspect import Signature
from typing import NamedTuple

import msgpack

from actors import Overloaded
from actors.wire import KEY_END, SignatureCodec, pack_tree
from runtime.model.serving._request import BadBody

# A replica has these methods besides its class's. No method of a class can have such a name.
OWN_PREFIX = "own:"
"""Followed by the name of a method, which a timer or a post calls."""
DELETE_METHOD = "keyed:delete"
DELETE_CODEC = SignatureCodec("delete_key", Signature(return_annotation=None))
WAKE_METHOD = "keyed:wake"
"""Tells a replica that there is a new post for one of its keys."""


class BadKey(BadBody):
    """A call has no usable key, or reuses an idempotency key. It did not run."""


class KeyOverloaded(Overloaded):
    """Too many calls wait for one key. A router does not send such a call again, as it does for its base."""


class Envelope(NamedTuple):
    key: bytes
    idempotency_key: str | None = None
    lost_attempts: tuple[str, ...] = ()
    """The earlier attempts that may have committed. If one did, the call gets its result."""
    pending: int | None = None
    """The id of the timer or post that the call stands for."""

    def pack(self) -> bytes:
        return self.key + KEY_END + pack_tree(self[1:])

    @classmethod
    def unpack(cls, data: bytes) -> "Envelope":
        key, _, rest = data.partition(KEY_END)
        return (
            cls(key, *msgpack.unpackb(rest, use_list=False, unicode_errors="surrogatepass"))
            if rest
            else cls(key)
        )
