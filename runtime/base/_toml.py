"""Reading the TOML files that users write, with errors that say where a mistake is and how to fix it."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runtime.base._settings import ConfigError
from runtime.base._text import decode_text


def read_toml(path: Path, *, example: str, quote: bool = True) -> dict[str, Any]:
    """Parse a file. A syntax error ends with `example`, and shows the faulty line if `quote` is set."""
    import tomllib  # The daemons check tables, but read no file.

    try:
        text = decode_text(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError("there is no such file; check the path, or create it.") from None
    except OSError as error:
        raise ConfigError(f"cannot be read ({error.strerror}); name a readable TOML file.") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {number} is not UTF-8 text; save the file as UTF-8.") from None

    lines = re.split(r"\r\n|\r|\n", text)
    try:
        return tomllib.loads("\n".join(lines) + "\n")
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = lines[int(place[1]) - 1] if place else ""
        may_be_secret = re.search(r"://.*@|postgres|password|^\s*url\b", line)
        quoted = f" in {line[:80]!r}" if line and quote and not may_be_secret else ""
        raise ConfigError(f"not valid TOML: {error}{quoted}; {_syntax_advice(line, example)}.") from None


def _syntax_advice(line: str, example: str) -> str:
    # Text pasted from a page or a chat brings no-break spaces and curly quotes, which look right.
    for character in line.partition("#")[0]:
        if not character.isascii():
            return f"retype the {unicodedata.name(character, 'unusual character').lower()} in plain ASCII"
    if line.startswith("```"):
        return "delete the Markdown fence lines"
    return f"write each key once, as in {example}"


def check_version(document: Mapping[str, Any], newest: int) -> None:
    version = document.get("version", newest)
    if type(version) is not int or version < 1:
        raise ConfigError(f"version is {version!r}; write version = {newest}, with no quotes.")
    if version > newest:
        raise ConfigError(
            f"version {version} is newer than this release reads ({newest}); upgrade trio-actors."
        )


def get_table(document: Mapping[str, Any], key: str, example: str = "") -> dict[str, Any]:
    """Copy a top-level table, which may be absent. Errors suggest `example`, or `key`, as its header."""
    if not isinstance(table := document.get(key, {}), dict):
        raise ConfigError(f"{key} must be a table; write [{example or key}], in single brackets.")
    return dict(table)
