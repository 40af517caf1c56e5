"""Translating pip's settings, which uv does not read, into uv's options and variables."""

import configparser
import os
import re
import socket
import ssl
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from actors.basics import dataclass
from runtime.base._errors import EnvSetupFailed
from runtime.base._text import decode_text

_OWN_INDEX = re.compile(r"-i|--index-url")
_TRUSTED_HOST = re.compile(r"--trusted-host[\s=]+(\S+)")
_SAME_IN_UV = {
    "client-cert": "SSL_CLIENT_CERT",
    "proxy": "ALL_PROXY",
    "trusted-host": "UV_INSECURE_HOST",
}
_CERTIFICATE_VARIABLES = "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"
_INSTALLER_PREFIXES = "PIP_", "UV_", "SETUPTOOLS_SCM_"


def installer_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Pick the variables of `env_vars` that the installer sees."""
    return {
        name: value
        for name, value in variables.items()
        if name.startswith(_INSTALLER_PREFIXES) or name in _CERTIFICATE_VARIABLES
    }


@dataclass(frozen=True)
class Installation:
    lines: list[str]
    """A requirements file. Credentials go here and not on a command line, which anyone can read."""
    variables: dict[str, str]


def plan_installation(
    requirements: Sequence[str], node: Mapping[str, str], chosen: Mapping[str, str], scratch: Path
) -> Installation:
    """Combine the `node`'s variables with those `chosen` in `env_vars`. uv's settings override pip's.

    The plan may refer to a file that this writes in `scratch`.
    """
    replaced = ("UV_DEFAULT_INDEX", "UV_INDEX_URL") if "PIP_INDEX_URL" in chosen else ()
    variables = {name: value for name, value in node.items() if name not in replaced} | dict(chosen)
    pip = _read_pip_settings(variables)
    lines = []
    # uv refuses a second index URL, where pip takes the last.
    if own_indexes := [line for line in requirements if _OWN_INDEX.match(line)]:
        lines.append(own_indexes[-1])
    elif pip.get("index-url"):
        lines.append(f"--index-url {_as_url(pip['index-url'])}")
    for option in "extra-index-url", "find-links":
        # pip skips a folder that does not exist, but uv would fail.
        lines += [f"--{option} {_as_url(each)}" for each in pip.get(option, "").split() if _may_exist(each)]
    if _is_on(pip.get("no-index")):
        lines.append("--no-index")
    for option in "only-binary", "no-binary":
        lines += [f"--{option} {each}" for each in pip.get(option, "").split()]
    for each in pip.get("constraint", "").split():
        lines.append(f"--constraint {each if '://' in each else Path(each).expanduser().absolute()}")

    hosts = [found[1] for line in requirements if (found := _TRUSTED_HOST.fullmatch(line))]
    pip["trusted-host"] = " ".join([*pip.get("trusted-host", "").split(), *hosts])
    implied = {theirs: pip[ours] for ours, theirs in _SAME_IN_UV.items() if pip.get(ours)}
    if (seconds := pip.get("timeout", pip.get("default-timeout", "")).partition(".")[0]).isdigit():
        implied["UV_HTTP_TIMEOUT"] = seconds
    if "--pre" in requirements or _is_on(pip.get("pre")):
        implied["UV_PRERELEASE"] = "allow"
    if _is_on(pip.get("require-hashes")):
        implied["UV_REQUIRE_HASHES"] = "1"
    lines += [
        line
        for line in requirements
        if line != "--pre" and line not in own_indexes and not _TRUSTED_HOST.fullmatch(line)
    ]
    if any(line.startswith("--extra-index-url") for line in lines):
        # As with pip, the highest version wins, whichever index has it.
        implied["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    named = [pip.get("cert"), *map(variables.get, _CERTIFICATE_VARIABLES)]
    return Installation(lines, implied | variables | _trust([each for each in named if each], scratch))


def _trust(named: list[str], scratch: Path) -> dict[str, str]:
    """Trust what pip does: the system's certificates, and those that are named. uv reads only one file."""
    places = [Path(each).expanduser() for each in (*named, ssl.get_default_verify_paths().cafile) if each]
    files = [file for each in places for file in (sorted(each.iterdir()) if each.is_dir() else [each])]
    contents = dict.fromkeys(each.read_bytes() for each in files if each.is_file())
    if not contents:
        return {}
    (bundle := scratch / "certificates.pem").write_bytes(b"\n".join(contents))
    return {"SSL_CERT_FILE": str(bundle)}


def _is_on(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on", "y", "t")


def _read_pip_settings(variables: Mapping[str, str]) -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for file in _pip_files(variables):
        try:
            parser.read_string(decode_text(file.read_bytes(), errors="replace"))
        except OSError:
            continue
        except configparser.Error as error:
            # The error's text quotes the line, which may hold a password.
            raise EnvSetupFailed(
                f"{file} on {socket.gethostname()} is not valid ({type(error).__name__})."
            ) from None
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
