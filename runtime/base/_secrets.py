"""Keeping credentials out of whatever is shown, and deriving a weaker one from the cluster's token."""

import hmac
import re
from collections.abc import Iterable
from urllib.parse import unquote

PREVIOUS_TOKEN_VARIABLE = "RUNTIME_PREVIOUS_TOKEN"

# The match is greedy up to the host, because people leave an "@" in a password unescaped.
_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s`'\")]+")
VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
"""How a requirements file refers to a secret."""
_SHORTEST_SECRET = 5
"""Hiding a "1" or a "true" would garble the text, and keep nothing secret."""


def metrics_token(token: str) -> str:
    """Return the token that can only read the metrics. The cluster's token cannot be worked out from it."""
    return hmac.new(token.encode(errors="surrogateescape"), b"read the metrics", "sha256").hexdigest()


def hide_values(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret with ***, also where it is escaped or has lost its surrounding white space."""
    values = {each.strip() for each in secrets if len(each.strip()) >= _SHORTEST_SECRET}
    for form in sorted(values | {repr(each)[1:-1] for each in values}, key=len, reverse=True):
        text = text.replace(form, "***")
    return text


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Hide `secrets` in `text`, and also the user, password and query of any URL."""
    return _QUERY.sub(r"\1***", _USER.sub("***", hide_values(text, secrets)))


def credentials_in(text: str) -> set[str]:
    """Return the password, or else the lone token, of each URL in `text`, both as written and decoded."""
    found = {user.partition(":")[2] or user for user in _USER.findall(text)}
    return found | {unquote(each) for each in found}
