"""Which TLS files a process uses.

Daemons are given theirs in environment variables, so that workers and jobs inherit them.
"""

import ipaddress
import os
from collections.abc import Callable
from dataclasses import astuple, field

from actors.basics import Tls, TlsError, dataclass
from runtime.base._public import public
from runtime.base._settings import ConfigError

FILE_VARIABLES = ("RUNTIME_TLS_CA", "RUNTIME_TLS_CERT", "RUNTIME_TLS_KEY")
_CHECK_NAMES_VARIABLE = "RUNTIME_TLS_CHECK_NAMES"
TLS_VARIABLES = (*FILE_VARIABLES, _CHECK_NAMES_VARIABLE)
_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}


@public
@dataclass(frozen=True)
class TlsFiles:
    """The paths of PEM files, for `connect` and `open_cluster`. A client needs only `ca`."""

    ca: str | os.PathLike[str]
    """The certificate of the authority that signed the cluster's certificates."""
    cert: str | os.PathLike[str] | None = None
    """This machine's certificate. A head or node needs it."""
    key: str | os.PathLike[str] | None = None
    """The private key of `cert`."""
    check_names: bool = field(default=False, kw_only=True)
    """Whether a peer's certificate must name the host that is dialled."""

    def __post_init__(self) -> None:
        # Processes in other folders read these later. Symlinks stay unresolved, as a renewal repoints them.
        for name in "ca", "cert", "key":
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, os.path.abspath(os.path.expanduser(path)))


def tls_from_paths(
    ca: str | None, cert: str | None, key: str | None, check_names: bool = False
) -> TlsFiles | None:
    if ca:
        return TlsFiles(ca, cert or None, key or None, check_names=check_names or _variable_asks_for_names())
    if cert or key or check_names:
        raise ConfigError("TLS needs a CA too; name its file with --tls-ca or RUNTIME_TLS_CA.")
    return None


def tls_from_environment() -> TlsFiles | None:
    ca, cert, key = map(os.environ.get, FILE_VARIABLES)
    return tls_from_paths(ca, cert, key)


def _variable_asks_for_names() -> bool:
    value = os.environ.get(_CHECK_NAMES_VARIABLE, "")
    if value.lower() not in _SWITCH:
        raise ConfigError(f"{_CHECK_NAMES_VARIABLE} is {value!r}; set it to 1 or 0.")
    return _SWITCH[value.lower()]


def tls_variables(files: TlsFiles | None) -> dict[str, str]:
    values = (*astuple(files)[:3], "1" if files.check_names else None) if files else ()
    return {name: value for name, value in zip(TLS_VARIABLES, values, strict=False) if value}


def for_client(files: TlsFiles | None) -> TlsFiles | None:
    """Few certificates name a client's address. A client that has none is known by a fingerprint."""
    if files is not None and (files.check_names or _variable_asks_for_names()):
        return TlsFiles(files.ca, check_names=True)
    return files


def load_tls(files: TlsFiles | None) -> Tls | None:
    try:
        return Tls(*astuple(files)) if files else None
    except TlsError as error:
        text = str(error)
        raise ConfigError(f"{text[0].upper()}{text[1:]}.") from None


def check_node_tls(files: TlsFiles | None) -> None:
    """Raise `ConfigError` if a head or node could not use these files, before one is started."""
    if files is not None and (files.cert is None or files.key is None):
        raise ConfigError(
            "A head or node needs a TLS certificate and key beside the CA; give --tls-cert and --tls-key."
        )
    load_tls(files)


def inherited_tls(head_url: str) -> Tls | None:
    """Load the TLS files that a node or worker inherited, if the cluster at `head_url` uses TLS."""
    return load_tls(tls_from_environment()) if is_secure(head_url) else None


def choose_tls(
    head_url: str, given: TlsFiles | None, remembered: Callable[[], TlsFiles | None]
) -> TlsFiles | None:
    """Choose the files with which to reach a head. Giving files for a plain-text head is an error."""
    if not is_secure(head_url):
        if given is not None:
            raise ConfigError(
                f"{head_url} is plain text, but TLS files are given; use a wss:// address, or leave them "
                "out and unset RUNTIME_TLS_CA."
            )
        return None
    if (files := given or remembered()) is None:
        raise ConfigError(f"{head_url} uses TLS; set RUNTIME_TLS_CA to the file of the cluster's CA.")
    return files


def is_secure(url: str) -> bool:
    return url.startswith("wss://")


def exposure_warning(host: str, *, secure: bool) -> str | None:
    """Return a warning if listening on `host` would expose plain-text traffic to a network."""
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host.lower() == "localhost"
    if secure or is_loopback:
        return None
    return (
        f"listening on {host} without TLS, so whoever is on that network can read calls and take over "
        "links; start the cluster with --tls-ca, --tls-cert and --tls-key"
    )
