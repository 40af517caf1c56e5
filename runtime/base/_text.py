"""Small helpers for decoding, matching and safely printing text that users wrote."""

import codecs
import difflib
import re
import sys
from collections.abc import Collection

_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_has_progress_line = False


def decode_text(data: bytes, errors: str = "strict") -> str:
    """Decode a file that a user wrote as UTF-8 or UTF-16, with or without a byte order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors)
    # These files start with an ASCII character, so in UTF-16 one of the first two bytes is zero.
    if 0 in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors)
    return data.decode("utf-8-sig", errors)


def closest(key: str, names: Collection[str], cutoff: float = 0.7) -> str | None:
    return next(iter(difflib.get_close_matches(key.lower(), names, n=1, cutoff=cutoff)), None)


def for_terminal(line: str) -> str:
    """Escape the characters of `line` that a terminal would act on."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], line)


def first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0]


def one_line(text: str) -> str:
    return " ".join(text.split())


def show_passing_line(line: str) -> None:
    """Redraw the progress line on stderr. Clear it, by passing "", before printing anything else."""
    global _has_progress_line
    if line or _has_progress_line:
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
    _has_progress_line = bool(line)
