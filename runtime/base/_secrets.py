"""Keeping credentials out of whatever is shown."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

# Greedy up to the host, since people leave an "@" in a password unescaped.
_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_QUERY = re.compile(r"(://[^\s?]+\?)[^\s`'\")]+")
VARIABLE = re.compile(r"\$\{([A-Z0-9_]+)\}")
"""How a requirements file refers to a secret."""
_SHORTEST_SECRET = 5
"""Hiding a "1" or a "true" would garble the text, and keep nothing secret."""


def hide_values(text: str, secrets: Iterable[str]) -> str:
    """Also as an exception would quote them: escaped, or without the line end that they were read with."""
    values = {each.strip() for each in secrets if len(each.strip()) >= _SHORTEST_SECRET}
    for form in sorted(values | {repr(each)[1:-1] for each in values}, key=len, reverse=True):
        text = text.replace(form, "***")
    return text


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """`text` without `secrets`, and without the user, password and query of any URL."""
    return _QUERY.sub(r"\1***", _USER.sub("***", hide_values(text, secrets)))


def credentials_in(text: str) -> set[str]:
    """The password, or else the lone token, of each URL, as written and decoded."""
    found = {user.partition(":")[2] or user for user in _USER.findall(text)}
    return found | {unquote(each) for each in found}
