"""What HTTP and gRPC requests share: the request id, the routing key, the bearer token and the records."""

import random
from time import perf_counter, time

from actors.wire import (
    MAX_IDEMPOTENCY_KEY,
    REQUEST_ID_PATTERN,
    current_trace,
    idempotency_key,
    meters,
    tracing,
)
from runtime.client.serving._handles import LONGEST_KEY_BYTES
from runtime.ingress._access_log import Entry, access_log
from runtime.ingress._failures import Failure
from runtime.ingress._routes import Served
from runtime.ingress._trips import Trip
from runtime.model.keyed._keys import MAX_KEY_BYTES, decode_key
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._request import RawHeaders, header_text


class Caller:
    """The client of one request. Create it in the request's task, so that calls and logs get the id."""

    cut: Failure | None = None
    """What to tell the client, if the ingress itself has cancelled the request's task."""

    def __init__(self, headers: RawHeaders, client: str | None = None) -> None:
        self.found = found = dict(headers)
        self.headers = headers
        self.client = client
        """The client's address. Behind a trusted proxy, it is the one that the proxy gives."""
        id, key = found.get(b"x-request-id", b"").decode("latin-1"), found.get(b"x-routing-key")
        # The id is random, because a counter would tell outsiders how many requests there have been.
        self.request_id = id if id and REQUEST_ID_PATTERN.fullmatch(id) else f"{random.getrandbits(64):016x}"
        current_trace.set(self.request_id)
        self._trip = Trip()
        self.served: Served | None = None
        self._span = None if tracing.tracer is None else tracing.tracer.begin_serving(found)
        self.key = header_text(key) if key else None
        self.length = found.get(b"content-length")
        self._authorization = found.get(b"authorization", b"")

    def record(self, protocol: str, status: int, method: str, path: str, client: str | None) -> None:
        """Count and log the request. `status` is an HTTP status, even for a gRPC call."""
        trip, deployment, route = self._trip, "", None
        seconds = perf_counter() - trip.arrived
        if self.served is not None:
            handle = self.served.handle
            deployment, route = handle.label, self.served.exposure.route
            handle.reporter.count((deployment, trip.version, protocol), seconds, trip.outcome(status))
        meters.timing("ingress", deployment, protocol).add(seconds, status)
        # A load balancer's probes would drown the rest.
        if access_log.is_on and (deployment or status != 200):
            request = self.request_id, client, protocol, method, path, route
            access_log.add(Entry(*request, status, deployment, trip, seconds, time()))
        if self._span is not None:
            self._span.end_serving(f"{protocol} {deployment}".rstrip(), status)

    def authorize(self, served: Served) -> None:
        """Check the key and the bearer token, and remove the token from the headers that the replica gets."""
        self.served, exposure = served, served.exposure
        if self.key is not None and len(self.key.encode()) > LONGEST_KEY_BYTES:
            raise Failure(431, "X-Routing-Key can be at most 64 KiB; use a hash of a longer key")
        if exposure.token_hash is not None:
            self._check_token(exposure)
        if exposure.keyed:
            given = header_text(self.found.get(b"idempotency-key", b""))
            if len(given) > MAX_IDEMPOTENCY_KEY:
                raise Failure(422, f"an Idempotency-Key can be at most {MAX_IDEMPOTENCY_KEY} characters")
            idempotency_key.set(given or None)

    def use_key(self, key: bytes) -> None:
        """Take the key in a keyed endpoint's path as the routing key."""
        if len(key) > MAX_KEY_BYTES:
            raise Failure(422, f"a key can be at most {MAX_KEY_BYTES:,} bytes")
        try:
            self.key = decode_key(key)
        except UnicodeDecodeError:
            raise Failure(422, "the key in the path is not UTF-8") from None

    def _check_token(self, exposure: Exposure) -> None:
        if not exposure.admits(self._authorization):
            raise Failure(
                401,
                "a valid token is required; send it as `Authorization: Bearer TOKEN`",
                headers=[(b"www-authenticate", b"Bearer")],
            )
        self.headers = [header for header in self.headers if header[0] != b"authorization"]
