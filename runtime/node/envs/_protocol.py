"""What the environment agent and its client say to each other, and the key that names an environment."""

import os
import sys
from pathlib import Path
from typing import TypeAlias

import actors
from actors.basics import dataclass
from runtime.base._settings import Settings
from runtime.model._env_spec import Packages, digest_of

FRAMEWORK_FOLDER = str(Path(actors.__file__).parents[1])
"""The folder from which `actors` and `runtime` are imported."""
_LAYOUT_VERSION = 1


@dataclass(frozen=True)
class Request:
    key: str
    packages: Packages
    wheels: str | None = None
    """The folder where the bundle `packages.wheels` is unpacked."""


@dataclass(frozen=True)
class Progress:
    """A build's new lines. The agent also sends it with no lines, to show that it is still alive."""

    build: str
    line_count: int
    """How many lines the build has printed. `lines` are the last of them."""
    lines: list[str]


@dataclass(frozen=True)
class Built:
    folder: str
    needs_own_start: bool = False
    """Whether the environment needs its own fork server, as the node's would miss part of it."""


@dataclass(frozen=True)
class Failed:
    reason: str


@dataclass(frozen=True)
class Interrupted:
    """The build was cut short through no fault of the request, so the client should retry."""

    reason: str


Reply: TypeAlias = Progress | Built | Failed | Interrupted


def patience(settings: Settings) -> float:
    """Return how long a client waits for a silent agent. This leaves time for a second attempt."""
    return min(settings.silence_timeout, settings.env_retry_timeout / 2)


def key_of(packages: Packages) -> str:
    """Return the cache key. It covers the node's packages, as an environment holds only what they lack."""
    installed = sorted(each.name for each in node_distributions())
    interpreter = sys.executable, sys.version
    return digest_of(_LAYOUT_VERSION, packages.digest, *interpreter, FRAMEWORK_FOLDER, installed)


def node_distributions() -> list[Path]:
    """The .dist-info folders of this interpreter's packages, in the order in which imports see them."""
    folders = [each for each in sys.path if os.path.isdir(each) and os.access(each, os.R_OK)]
    return [Path(each, name) for each in folders for name in os.listdir(each) if name.endswith(".dist-info")]
