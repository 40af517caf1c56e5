"""A deployment's versions, and what a deploy, a promotion and a rollback do to them. No I/O and no clock.

The head stores `Versions`, so a new field needs a default, and no field can be renamed.
"""

from dataclasses import replace

from actors import ActorNotFound
from actors.basics import dataclass
from runtime.model._env_spec import digest_of
from runtime.model._specs import Exit
from runtime.model.serving._exposure import Exposure
from runtime.model.serving._spec import Autoscale, DeploymentSpec

FIRST_VERSION = ("it is new",)
"""The differences of a deployment that did not exist."""
_SHOWN_INGREDIENTS = {
    *("class", "version", "resources", "labels", "concurrency", "max_ongoing"),
    *("drain_timeout", "stall_timeout"),
}
"""The others are digests, or may hold secrets."""


@dataclass(frozen=True)
class Versions:
    current: DeploymentSpec
    canary: DeploymentSpec | None = None
    share: float = 0.0
    """The canary's part of the traffic."""
    depth: int = 0
    """How many versions came before `current`. The store keeps the last few, by their own depths."""
    adjusted: tuple[str, ...] = ()
    """Which of "replicas" and "bearer_token" were changed since `current` came. A rollback keeps those."""
    change: str = ""
    """The id of the request that led here, so that a request which is sent twice takes effect once."""
    differences: tuple[str, ...] = ()
    """What that request changed, in words."""

    @property
    def specs(self) -> list[DeploymentSpec]:
        return [self.current] if self.canary is None else [self.current, self.canary]

    @property
    def newest(self) -> DeploymentSpec:
        return self.canary or self.current


@dataclass(frozen=True)
class Deploy:
    id: str
    spec: DeploymentSpec
    canary: float | None = None
    omitted: tuple[str, ...] = ()
    """The fields of `spec` that the user did not give, and that the deployment is to keep as they are."""


@dataclass(frozen=True)
class Failure:
    exit: Exit
    summary: str | None = None
    """What went wrong, unless it is that a replica failed to start."""


@dataclass(frozen=True)
class Outcome:
    """What became of a request to change a deployment."""

    version: str
    replicas: int | Autoscale
    share: float | None
    """Not None if `version` is a canary."""
    differences: tuple[str, ...]
    failure: Failure | None = None
    followed: str | None = None
    """If this request had to wait for another, the version which that one left."""
    overtaken_by: str | None = None
    """The version of a later request, if that has replaced this one or is about to."""


def after_deploy(before: Versions | None, deploy: Deploy) -> Versions:
    spec = deploy.spec
    if before is None:
        if deploy.canary is not None:
            raise ActorNotFound(
                f"there is no deployment named {spec.name!r} for a canary to run beside; "
                "check the name, or deploy the first version without `canary`"
            )
        return Versions(spec)
    current = before.current
    # What is omitted comes from the canary only if this deploy is about that canary.
    is_about_canary = before.canary and _has_same_ingredients(spec, before.canary)
    if deploy.canary is None and _has_same_ingredients(spec, current):
        is_about_canary = False
    kept = before.newest if is_about_canary else current
    spec = replace(spec, **{name: getattr(kept, name) for name in deploy.omitted})
    if deploy.canary is None or _runs_as(spec, current):
        return _with_current(before, _reusing_replicas(spec, before.specs, current))
    spec = _reusing_replicas(spec, before.specs[1:], current)
    return replace(before, canary=spec, share=deploy.canary)


def after_promotion(before: Versions) -> Versions:
    if before.canary is None:
        raise ActorNotFound(
            f"{before.current.name} has no canary to promote, and version {before.current.revision} has all "
            "its traffic; `runtime events` shows whether a canary was rolled back"
        )
    return _with_current(before, before.canary)


def without_canary(before: Versions) -> Versions:
    return replace(before, canary=None, share=0.0)


def after_rollback(before: Versions, earlier: DeploymentSpec | None) -> Versions:
    """Go back to `earlier`, the version whose depth is one less."""
    current = before.current
    if earlier is None:
        raise ActorNotFound(
            f"{current.name} has no version from before {current.revision} to go back to; deploy the one "
            "that you want"
        )
    if "replicas" in before.adjusted:
        earlier = replace(earlier, replicas=current.replicas)
    # A rollback is made in a hurry, and must not leave a guarded route open.
    keeps_token = "bearer_token" in before.adjusted or _token_of(earlier) is None
    if keeps_token and earlier.exposure and current.exposure:
        earlier = replace(earlier, exposure=replace(earlier.exposure, token_hash=_token_of(current)))
    earlier = _reusing_replicas(earlier, [current], current)
    return Versions(earlier, depth=before.depth - 1, adjusted=before.adjusted)


def after_restoring(before: Versions, restored: Versions) -> Versions:
    """Go back to exactly `restored`, which the last change replaced."""
    current = _reusing_replicas(restored.current, [before.current], before.current)
    canary = restored.canary and _reusing_replicas(restored.canary, before.specs[1:], current)
    return replace(restored, current=current, canary=canary)


def describe_differences(before: Versions | None, after: Versions) -> tuple[str, ...]:
    """List what changes, in words that hold no secret. The list is empty if nothing does."""
    if before is None:
        return FIRST_VERSION
    found = []
    if after.canary is not None:
        is_same = before.canary is not None and before.canary.revision == after.canary.revision
        found += _compare(before.newest if is_same else before.current, after.canary)
        if not is_same or before.share != after.share:
            was = show_share(before.share) if is_same else "none"
            found.append(f"canary's traffic: {was} -> {show_share(after.share)}")
    if after.canary is None or not _runs_as(before.current, after.current):
        found += _compare(before.current, after.current)
    if before.canary is not None and before.canary.revision != after.newest.revision:
        found.append(f"the canary {before.canary.revision} is removed")
    elif before.canary is not None and after.canary is None:
        found.append(f"the canary {before.canary.revision} is promoted")
    return tuple(found)


def show_share(share: float) -> str:
    return f"{share * 100:g}%"


def show_replicas(replicas: int | Autoscale) -> str:
    if isinstance(replicas, int):
        return f"{replicas} replica{'' if replicas == 1 else 's'}"
    return f"{replicas.min} to {replicas.max} replicas"


def _with_current(before: Versions, spec: DeploymentSpec) -> Versions:
    current = before.current
    if spec.revision != current.revision or spec.user_config != current.user_config:
        return Versions(spec, depth=before.depth + 1)
    adjusted = {*before.adjusted}
    adjusted |= {"replicas"} if spec.replicas != current.replicas else set()
    adjusted |= {"bearer_token"} if _token_of(spec) != _token_of(current) else set()
    return Versions(spec, depth=before.depth, adjusted=tuple(sorted(adjusted)))


def _reusing_replicas(
    spec: DeploymentSpec, candidates: list[DeploymentSpec], current: DeploymentSpec
) -> DeploymentSpec:
    """Give `spec` the revision of a candidate whose replicas will do for it, or else one of its own."""
    for other in sorted(candidates, key=lambda each: each.user_config != spec.user_config):
        # Nothing can take a configuration back out of a replica.
        if _has_same_ingredients(spec, other) and (spec.user_config or not other.user_config):
            return replace(spec, given_revision=other.revision)
    if _has_same_ingredients(spec, current) or any(each.revision == spec.revision for each in candidates):
        taken = [current.revision, *(each.revision for each in candidates)]
        return replace(spec, given_revision=spec.labelled(digest_of(taken, spec.user_config)))
    return spec


def _runs_as(one: DeploymentSpec, other: DeploymentSpec) -> bool:
    return one.user_config == other.user_config and _has_same_ingredients(one, other)


def _has_same_ingredients(one: DeploymentSpec, other: DeploymentSpec) -> bool:
    ours, theirs = _comparable_ingredients(one, other)
    return ours == theirs


def _comparable_ingredients(*specs: DeploymentSpec) -> list[dict[str, object]]:
    """A spec that an earlier release stored has no digests, so it can be compared only byte for byte."""
    if all(each.program.digests for each in specs):
        return [each.ingredients for each in specs]
    return [replace(each, program=replace(each.program, digests=None)).ingredients for each in specs]


def _token_of(spec: DeploymentSpec) -> str | None:
    return spec.exposure.token_hash if spec.exposure else None


def _compare(old: DeploymentSpec, new: DeploymentSpec) -> list[str]:
    found = []
    ingredients = _comparable_ingredients(old, new)
    before, after = (each | _options_of(spec) for each, spec in zip(ingredients, (old, new), strict=True))
    for name, value in after.items():
        if value != before[name]:
            is_shown = name in _SHOWN_INGREDIENTS or name not in ingredients[0]
            found.append(f"{name}: {_show(before[name])} -> {_show(value)}" if is_shown else name)
    if old.user_config != new.user_config:
        found.append("user_config")
    if _token_of(old) != _token_of(new):
        found.append(f"bearer_token{'' if _token_of(new) else ' is removed'}")
    if not found and old.exposure != new.exposure:
        found.append("the methods that the ingress serves")
    return found


def _options_of(spec: DeploymentSpec) -> dict[str, object]:
    exposure = spec.exposure or Exposure(None, {})
    return {
        "replicas": spec.replicas,
        "max_queued": spec.max_queued,
        "max_unavailable": spec.max_unavailable,
        "start_timeout": spec.program.start_timeout,
        "placement": "pack" if spec.needs.pack else "spread",
        "wait_for_node": spec.needs.wait_for_node,
        "grpc": bool(exposure.grpc_methods),
        "route": exposure.route,
        "request_timeout": exposure.request_timeout,
        "cors_origins": list(exposure.cors_origins) or None,
    }


def _show(value: object) -> str:
    return "none" if value in (None, {}) else f"{value:g}" if isinstance(value, float) else str(value)
