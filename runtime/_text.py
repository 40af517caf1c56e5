"""Users' text, kept as text."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_NAME_LENGTH = 200


def for_terminal(line: str) -> str:
    """`line` with whatever a terminal would act on spelled out instead."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], line)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name) <= _MAX_NAME_LENGTH:
        raise ValueError(f"a name must be 1 to {_MAX_NAME_LENGTH} printable characters, not {name!r}")
