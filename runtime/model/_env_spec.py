"""An environment as it is sent and stored: paths have become digests, and inheritance is resolved.

These records are stored, so a new field needs a default, and no field can be renamed.
"""

import hashlib
from dataclasses import field
from functools import cached_property

from actors.basics import dataclass


@dataclass(frozen=True)
class Packages:
    """Everything that the build of a virtual environment depends on, apart from the node."""

    requirements: tuple[str, ...] = field(repr=False)
    """The lines of one requirements file."""
    constraints: tuple[str, ...] = field(default=(), repr=False)
    wheels: str | None = None
    """The digest of the bundle of local files, which the lines name relative to its folder."""
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    """The variables from `env_vars` that are meant for the installer."""
    secrets: tuple[str, ...] = field(default=(), repr=False)
    """The values that have been filled in for ${NAME} in the lines."""
    require_hashes: bool = False
    """Whether every package needs a hash. As in pip, that is so once any requirement has one."""
    origins: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """The file and line of each requirement and then each constraint, or "". Only errors use them."""

    @cached_property
    def digest(self) -> str:
        parts = self.requirements, self.constraints, self.wheels, sorted(self.variables.items())
        # Only a true value counts, so that the digests in existing stores still hold.
        return digest_of(*parts, *["require hashes"] * self.require_hashes)


@dataclass(frozen=True)
class EnvSpec:
    packages: Packages | None = None
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    working_dir: str | None = None
    """The digest of the folder's bundle. `py_modules` is also a digest."""
    py_modules: str | None = None

    @cached_property
    def digest(self) -> str:
        packages = self.packages and self.packages.digest
        return digest_of(packages, sorted(self.variables.items()), self.working_dir, self.py_modules)

    @property
    def bundles(self) -> list[str]:
        wheels = self.packages.wheels if self.packages else None
        return [each for each in (self.working_dir, self.py_modules, wheels) if each is not None]


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]
