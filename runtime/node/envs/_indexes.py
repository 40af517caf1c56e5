"""Translating pip's index settings, which uv does not read, into uv's options and variables."""

import configparser
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runtime.base._errors import EnvSetupFailed
from runtime.base._text import decode_text

_OWN_INDEX = re.compile(r"-i|--index-url")
_TRUSTED_HOST = re.compile(r"--trusted-host[\s=]+(\S+)")
_SAME_IN_UV = {
    "cert": "SSL_CERT_FILE",
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}


@dataclass(frozen=True)
class Installation:
    lines: list[str]
    """A requirements file. Credentials go here and not on a command line, which anyone can read."""
    variables: dict[str, str]


def plan_installation(
    requirements: Sequence[str], node: Mapping[str, str], chosen: Mapping[str, str]
) -> Installation:
    """Combine the `node`'s variables with those `chosen` in `env_vars`. uv's settings override pip's."""
    replaced = ("UV_DEFAULT_INDEX", "UV_INDEX_URL") if "PIP_INDEX_URL" in chosen else ()
    variables = {name: value for name, value in node.items() if name not in replaced} | dict(chosen)
    pip = _read_pip_settings(variables)
    lines = []
    if pip.get("index-url") and not any(_OWN_INDEX.match(line) for line in requirements):
        lines.append(f"--index-url {_as_url(pip['index-url'])}")
    for option in "extra-index-url", "find-links":
        # pip skips a folder that does not exist, but uv would fail.
        lines += [f"--{option} {_as_url(each)}" for each in pip.get(option, "").split() if _may_exist(each)]
    if pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        lines.append("--no-index")

    hosts = [found[1] for line in requirements if (found := _TRUSTED_HOST.fullmatch(line))]
    pip["trusted-host"] = " ".join([*pip.get("trusted-host", "").split(), *hosts])
    implied = {theirs: pip[ours] for ours, theirs in _SAME_IN_UV.items() if pip.get(ours)}
    if (seconds := pip.get("timeout", pip.get("default-timeout", "")).partition(".")[0]).isdigit():
        implied["UV_HTTP_TIMEOUT"] = seconds
    if "--pre" in requirements:
        implied["UV_PRERELEASE"] = "allow"
    lines += [line for line in requirements if line != "--pre" and not _TRUSTED_HOST.fullmatch(line)]
    if any(line.startswith("--extra-index-url") for line in lines):
        # As with pip, a version that one index lacks may come from another.
        implied["UV_INDEX_STRATEGY"] = "unsafe-first-match"
    return Installation(lines, implied | variables)


def _read_pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_files(variables):
        try:
            parser.read_string(decode_text(file.read_bytes(), errors="replace"))
        except OSError:
            continue
        except configparser.Error as error:
            # The error's text quotes the line, which may hold a password.
            raise EnvSetupFailed(f"{file} on the node is not valid ({type(error).__name__}).") from None
    found = [pair for section in ("global", "install") if section in parser for pair in parser.items(section)]
    found += [(name[4:], value) for name, value in variables.items() if name.startswith("PIP_") and value]
    return {name.lower().replace("_", "-").removeprefix("--"): value.strip() for name, value in found}


def _pip_files(variables: Mapping[str, str]) -> list[Path]:
    """Return pip's configuration files, in pip's order. Later files override earlier ones."""
    named = variables.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = (variables.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    home = Path(variables.get("HOME") or os.path.expanduser("~"))
    folders = [*(Path(each, "pip") for each in shared), Path("/etc")]
    if not (named and os.path.exists(named)):
        folders += [home / ".pip", Path(variables.get("XDG_CONFIG_HOME") or home / ".config", "pip")]
    return [*(each / "pip.conf" for each in (*folders, Path(sys.prefix))), *([Path(named)] if named else [])]


def _as_url(place: str) -> str:
    return place if "://" in place else Path(os.path.abspath(os.path.expanduser(place))).as_uri()


def _may_exist(place: str) -> bool:
    url = _as_url(place)
    return not url.startswith("file:") or os.path.exists(unquote(urlsplit(url).path))
