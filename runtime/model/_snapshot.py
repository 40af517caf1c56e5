"""What a worker cannot get by importing the user's files, as the caller had it when it started the work."""

import hashlib
from dataclasses import field

from actors.basics import dataclass


@dataclass(frozen=True)
class Snapshot:
    """Pickled parts of a program. They count as code, so only a spawn or a task can carry them."""

    function: bytes | None = field(default=None, repr=False)
    """A task that has no name to import, such as a lambda, with what it captures."""
    globals: dict[str, bytes] = field(default_factory=dict, repr=False)
    """The globals that the program set after its imports, by "module:name" or "module:Class.name"."""
    variables: dict[str, str | None] = field(default_factory=dict, repr=False)
    """The environment variables that the program set or removed, and that the work's own code reads."""
    key: str = ""
    """If not empty, a worker that has loaded the function of a snapshot with this key uses it again."""
    shared: tuple[bytes, ...] = field(default=(), repr=False)
    """The names of the shared values that a task's pickles refer to."""

    @property
    def digest(self) -> str:
        digest = hashlib.sha256(self.function or b"")
        for name in sorted(self.globals):
            digest.update(name.encode())
            digest.update(self.globals[name])
        digest.update(ascii(sorted(self.variables.items())).encode())
        return digest.hexdigest()[:32]
