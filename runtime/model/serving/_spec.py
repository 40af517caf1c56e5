"""What a deployment is asked to be, and what routers are told about it.

`DeploymentSpec` and its parts are stored, so a new field needs a default, and no field can be renamed.
"""

import hashlib
from dataclasses import field
from functools import cached_property

from actors.basics import dataclass
from actors.wire import Address, Location
from runtime.base._checks import check_amount, check_count
from runtime.base._public import public
from runtime.model._env_spec import EnvSpec, digest_of
from runtime.model._needs import Needs
from runtime.model._specs import Program
from runtime.model.serving._exposure import Exposure

MAX_REPLICAS = 4096
"""The head starts all replicas at once, so a typing mistake must not be able to ask for millions."""


@public
@dataclass(frozen=True)
class Autoscale:
    """Makes the number of replicas follow the load, as in `replicas=Autoscale(min=1, max=8, target=4)`."""

    min: int
    """The fewest replicas. It may be 0."""
    max: int
    """The most replicas."""
    target: float
    """How many running and queued requests each replica should have."""
    down_after: float = 30.0
    """Seconds for which demand must stay low before replicas are removed."""

    def __post_init__(self) -> None:
        check_count("min", self.min, 0)
        check_count("max", self.max, max(1, self.min), MAX_REPLICAS)
        check_amount("target", self.target)
        check_amount("down_after", self.down_after)


@dataclass(frozen=True)
class UserConfig:
    """The encoded argument of a replica's `reconfigure`."""

    data: bytes = field(repr=False, compare=False)
    digest: str
    """The same for equal values, even if their bytes differ."""


@dataclass(frozen=True)
class DeploymentSpec:
    name: str
    program: Program
    replicas: int | Autoscale
    concurrency: int
    max_ongoing: int
    max_queued: int
    batch_size: int = 1
    max_unavailable: int = 0
    needs: Needs = field(default_factory=Needs)
    version: str | None = None
    exposure: Exposure | None = None
    owner: str | None = None
    """The client or worker whose end also ends this pool. None for a deployment."""
    owner_client: Address | None = None
    console: Address | None = None
    elastic: bool = False
    """Whether replicas may exceed `max_ongoing` while they answer quickly."""
    user_config: UserConfig | None = None
    given_revision: str | None = None
    """Set by the head, to keep the revision of running replicas that will do, or to get new ones."""
    keyed: bool = False

    @cached_property
    def revision(self) -> str:
        """A short digest that changes exactly when the replicas must be replaced."""
        if self.given_revision is not None:
            return self.given_revision
        return self.labelled(digest_of(self.ingredients) if self.program.digests else self._digest_of_bytes())

    @cached_property
    def ingredients(self) -> dict[str, object]:
        """All that a replica is made from, under the names that users see in a list of changes."""
        program, shape, env = self.program, self.needs.shape, self.program.env or EnvSpec()
        arguments, snapshot = program.arguments or b"", program.snapshot
        has_snapshot = snapshot is not None and (snapshot.globals or snapshot.variables)
        digests = program.digests or {
            "code": program.code.bundle,
            "arguments": hashlib.sha256(arguments).hexdigest(),
            "globals": snapshot.digest if snapshot and has_snapshot else None,
            "registered types": program.registered.digest if program.registered else None,
            "libraries' settings": None,
        }
        return {
            "class": f"{program.code.module}:{program.code.qualname}",
            **digests,
            "script's arguments": program.creator.arguments[1:] if program.creator.reads_arguments else (),
            "pip": env.packages and env.packages.digest,
            "env_vars": sorted(env.variables.items()),
            "working_dir": env.working_dir,
            "py_modules": env.py_modules,
            "version": self.version,
            "resources": dict(shape.resources),
            "labels": dict(shape.labels),
            "concurrency": self.concurrency,
            "max_ongoing": f"{self.max_ongoing} or more" if self.elastic else self.max_ongoing,
            "drain_timeout": program.grace,
            "stall_timeout": program.stall_timeout,
        }

    def labelled(self, digest: str) -> str:
        return f"{self.version}+{digest[:8]}" if self.version else digest[:8]

    def _digest_of_bytes(self) -> str:
        """The revision of a spec that an earlier release stored. If it changed, an upgrade would restart."""
        program, shape = self.program, self.needs.shape
        made_of = (
            (program.code.module, program.code.qualname, program.code.bundle, program.grace),
            (self.concurrency, self.max_ongoing, shape.resources, shape.labels, self.version),
        )
        digest = hashlib.sha256(repr(made_of).encode())
        digest.update(program.arguments or b"")
        if self.elastic:
            digest.update(b"elastic")
        if program.stall_timeout is not None:
            digest.update(repr(program.stall_timeout).encode())
        if program.env is not None:
            digest.update(program.env.digest.encode())
        if program.registered is not None:
            digest.update(program.registered.digest.encode())
        if program.creator.reads_arguments:
            digest.update(b"".join(b"\0" + each for each in program.creator.arguments[1:]))
        if program.snapshot is not None and (program.snapshot.globals or program.snapshot.variables):
            digest.update(program.snapshot.digest.encode())
        return digest.hexdigest()


@dataclass(frozen=True)
class Member:
    id: str
    label: str
    location: Location
    max_ongoing: int
    elastic: bool = False
    version: str = ""
    """The revision that the replica runs, as status shows it."""
    place: int | None = None
    """A small number, unique within the version, that passes from a dead replica to its replacement.

    It is None for a replica that was started by a release without places.
    """


@dataclass(frozen=True)
class Split:
    """How requests are divided between a canary and the version that it may replace."""

    version: str
    """The canary's version. Members of any other version get the rest of the requests."""
    share: float
    """The part of the requests, and of the routing keys, that goes to the canary. It is between 0 and 1."""
    by_place: bool = False
    """Whether a key keeps its place, and so changes version only when both versions have that place or the
    old one has left it. In a plain rollout each key then moves once, but the share of keys is not exact."""


@dataclass(frozen=True)
class Table:
    """The replicas that requests should go to."""

    stamp: str
    members: list[Member]
    max_queued: int
    at_once: int
    """How many requests one replica can run without any of them waiting."""
    first_replica_timeout: float | None = None
    """Seconds to wait for a first replica. None means the usual wait for a restart."""
    canary: Split | None = None
    """None means that all members are alike, whatever their versions."""
    keyed: bool = False
    draining: tuple[str, ...] = ()
    """If keyed, the replicas that are no longer members, and that may still be finishing turns."""


@dataclass(frozen=True)
class Routes:
    """The deployments that the ingress serves, by name."""

    stamp: str
    exposures: dict[str, Exposure]
    drain_timeouts: dict[str, float]
