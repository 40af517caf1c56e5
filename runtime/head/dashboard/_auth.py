"""Who may ask the dashboard for what. No I/O and no clock."""

import hashlib
import hmac
import ipaddress
import secrets
from collections.abc import Iterable
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from actors.basics import dataclass
from actors.wire import BoundedDict
from runtime.base._secrets import metrics_token
from runtime.services._observing import TICKET_SECONDS

KEY_SECONDS = 12 * 3600.0

Credential: TypeAlias = Literal["none", "ticket", "key", "token"]
"""A "token" is the cluster's or the one for metrics, so a route that needs it may only serve metrics."""


class Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Request:
    method: str
    target: str
    headers: dict[str, str]
    scheme: str
    local_address: str
    """The head's IP address on which the request arrived."""


class _Secrets:
    """Secrets that expire. They are kept as digests, so that the time of a look-up reveals nothing."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._expiries: BoundedDict[bytes, float] = BoundedDict(256)

    def issue(self, now: float) -> str:
        secret = secrets.token_urlsafe(32)
        self._expiries.put(_digest(secret), now + self._seconds)
        return secret

    def holds(self, secret: str, now: float) -> bool:
        return now < (self._expiries.get(_digest(secret)) or -float("inf"))

    def revoke(self, secret: str) -> None:
        self._expiries.discard(_digest(secret))


class DashboardAuth:
    """A holder of the token gets a ticket, which a browser trades, once, for a key that can only read.

    The key is sent as a header and is not a cookie, because a browser would also send a cookie to every
    other port of this host, where users' applications listen.
    """

    def __init__(self, token: str, names: Iterable[str]) -> None:
        self._tokens = {_digest(token), _digest(metrics_token(token))}
        self._own_names = {"localhost", *(name.lower() for name in names)}
        self._learned_names: BoundedDict[str, bool] = BoundedDict(64)
        self._tickets = _Secrets(TICKET_SECONDS)
        self._signing_key = hmac.digest(token.encode(errors="surrogateescape"), b"dashboard keys", "sha256")

    def issue_ticket(self, name: str, now: float) -> str:
        """Issue a ticket, and accept `name` as a host name, since the caller's browser will use it."""
        self._learned_names.put(name.lower(), True)
        return self._tickets.issue(now)

    def issue_key(self, now: float) -> str:
        """A key is its expiry, signed. So it also works at another head, or after a restart of this one."""
        return self._sign(str(int(now + KEY_SECONDS)))

    def check(self, request: Request, needs: Credential, now: float) -> None:
        host = request.headers.get("host", "")
        if not self._is_ours(host, request.local_address):
            raise Refused(403, "This is not a name of the head. Use its IP address or its host name.")
        own_origin = f"{request.scheme}://{host}"
        if request.headers.get("origin", own_origin) != own_origin:
            raise Refused(403, "Other sites' pages may not use the dashboard.")

        kind, _, secret = request.headers.get("authorization", "").partition(" ")
        secret = secret.strip() if kind.lower() == "bearer" else ""
        if needs == "token" and _digest(secret) not in self._tokens:
            raise Refused(401, "Send what `runtime token --metrics` prints as a bearer token.")
        if needs == "key" and not self._is_key(secret, now):
            raise Refused(401, "Run `runtime dashboard` to sign in.")
        if needs == "ticket":
            if not self._tickets.holds(secret, now):
                raise Refused(401, "This link has expired, or has been used. Run `runtime dashboard` again.")
            self._tickets.revoke(secret)

    def _sign(self, expiry: str) -> str:
        return f"{expiry}-{hmac.digest(self._signing_key, _digest(expiry), 'sha256').hex()}"

    def _is_key(self, secret: str, now: float) -> bool:
        expiry = secret.partition("-")[0]
        return hmac.compare_digest(_digest(secret), _digest(self._sign(expiry))) and now < int(expiry)

    def _is_ours(self, host: str, local_address: str) -> bool:
        """Whether a Host header names the head. Any port is accepted, so that tunnels work."""
        try:
            parts = urlsplit(f"//{host}")
            name = parts.hostname or ""
            if parts.netloc != host or "@" in host:
                return False
            if name in self._own_names or self._learned_names.get(name):
                return True
            address = ipaddress.ip_address(name)
            return address.is_loopback or address == ipaddress.ip_address(local_address)
        except ValueError:
            return False


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="backslashreplace")).digest()
