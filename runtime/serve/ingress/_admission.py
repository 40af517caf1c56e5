"""What HTTP and gRPC both make of a request's headers."""

import hmac
import random
import re

from runtime.serve._exposure import Exposure, hash_token
from runtime.serve._request import RawHeaders, header_text
from runtime.serve.ingress._failures import Failure

# Narrow, because the id is repeated in the log and in the reply.
_REQUEST_ID = re.compile(rb"[\w.:=+/@-]{1,128}")


class Caller:
    __slots__ = ("_authorization", "headers", "key", "length", "request_id")

    def __init__(self, headers: RawHeaders) -> None:
        found = dict(headers)
        self.headers = headers
        id, key = found.get(b"x-request-id"), found.get(b"x-routing-key")
        self.request_id = (
            id.decode() if id and _REQUEST_ID.fullmatch(id) else f"{random.getrandbits(64):016x}"
        )
        self.key = header_text(key) if key else None
        self.length = found.get(b"content-length")
        self._authorization = found.get(b"authorization", b"")

    def authorize(self, exposure: Exposure) -> None:
        """The token goes no further than here."""
        if exposure.token_hash is None:
            return
        scheme, _, token = self._authorization.partition(b" ")
        matches = hmac.compare_digest(hash_token(token.strip()), exposure.token_hash)
        if not matches or scheme.lower() != b"bearer":
            raise Failure(
                401,
                "a valid token is required; send it as `Authorization: Bearer TOKEN`",
                headers=[(b"www-authenticate", b"Bearer")],
            )
        self.headers = [header for header in self.headers if header[0] != b"authorization"]
