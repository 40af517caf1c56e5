"""What a piece of work needs of a node, and what it is given there."""

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypedDict

from actors.basics import dataclass
from runtime.base._resources import Resources, check_resources, show_resources

Labels: TypeAlias = dict[str, str]

DEDICATED_LABEL = "runtime/dedicated"
"""A node with this label takes only the work that asks for it."""


class NeedsOptions(TypedDict, total=False):
    resources: Mapping[str, float | str] | None
    """The amounts to reserve while the work runs, as in {"CPU": 1, "memory": "8GiB"}."""
    labels: Mapping[str, str] | None
    """Labels that the work's node must have."""
    placement: Literal["spread", "pack"]
    """"spread", the default, prefers the emptiest node, and "pack" prefers the fullest."""
    wait_for_node: bool
    """Wait for a node to join, instead of raising `Infeasible`."""


@dataclass(frozen=True)
class Needs:
    resources: Resources = field(default_factory=dict)
    labels: Labels = field(default_factory=dict)
    pack: bool = False
    wait_for_node: bool = False

    @cached_property
    def shape(self) -> "ResourceShape":
        return ResourceShape(tuple(sorted(self.resources.items())), tuple(sorted(self.labels.items())))


@dataclass(frozen=True)
class ResourceShape:
    """Resources and labels in a hashable form. All work with the same shape fits the same nodes."""

    resources: tuple[tuple[str, float], ...]
    labels: tuple[tuple[str, str], ...] = ()

    def fits(self, resources: Mapping[str, float], labels: Mapping[str, str]) -> bool:
        has_enough = all(resources.get(name, 0) >= amount for name, amount in self.resources)
        return has_enough and self.suits(labels)

    def suits(self, labels: Mapping[str, str]) -> bool:
        """Whether the work may run on a node with these labels."""
        if DEDICATED_LABEL in labels and (DEDICATED_LABEL, labels[DEDICATED_LABEL]) not in self.labels:
            return False
        return all(labels.get(name) == value for name, value in self.labels)

    def __str__(self) -> str:
        labels = ", ".join(f"{name}={value}" for name, value in self.labels)
        return show_resources(dict(self.resources)) + (f" on a node labelled {labels}" if labels else "")


@dataclass(frozen=True)
class Grant:
    node: str
    gpus: tuple[int, ...] = ()
    """The granted GPUs, as positions in the node's list of devices."""
    cpus: float = 0.0


def check_labels(labels: Mapping[str, str] | None) -> Labels:
    if labels is not None and not (
        isinstance(labels, Mapping)
        and all(isinstance(text, str) and text.isprintable() for pair in labels.items() for text in pair)
    ):
        raise ValueError(f'labels must map text to text, as in {{"zone": "a"}}, not {labels!r}')
    return dict(sorted((labels or {}).items()))


_REMEDY_FOR_OPTION = {
    "num_cpus": 'to reserve it, pass resources={"CPU": ...}',
    "num_gpus": 'to reserve it, pass resources={"GPU": ...}',
    "memory": 'to reserve it, pass resources={"memory": ...}',
    "ray_actor_options": "pass resources, labels and env by themselves",
    "runtime_env": "pass env=runtime.Env(...)",
    "max_retries": "to run a task again if its worker dies, pass retries",
    "retry_exceptions": "a task that raises is not retried, so catch the error and run it again",
    "max_task_retries": "to have a call retried, mark its method @actors.idempotent",
    "num_returns": "to give several results, return a tuple",
    "lifetime": "to have an actor outlive its creator, pass detached=True",
    "get_if_exists": "pass get_existing=True",
    "max_concurrency": "set concurrency in the class statement",
    "num_replicas": "pass replicas",
    "autoscaling_config": "pass replicas=runtime.Autoscale(min, max, target)",
    "max_ongoing_requests": "pass concurrency for the calls that run, or max_ongoing for those that are held",
    "max_queued_requests": "pass max_queued",
    "route_prefix": "pass route",
}
"""Ray's options, which ported programs still pass."""


def check_needs(options: NeedsOptions, known: Any = NeedsOptions, default: Resources | None = None) -> Needs:
    """Check `options` against the TypedDict `known`. Their resources override the `default` amounts."""
    if unknown := options.keys() - known.__annotations__.keys():
        name = min(unknown)
        remedy = f"{_REMEDY_FOR_OPTION[name]}. To" if name in _REMEDY_FOR_OPTION else "to"
        raise TypeError(
            f"there is no option {name!r}; {remedy} pass a keyword to your own code, use functools.partial"
        )
    asked = options.get("resources") or {}
    check_resources(asked)
    resources = check_resources({**(default or {}), **asked})
    if resources.get("GPU", 0) > 1 and not resources["GPU"].is_integer():
        raise ValueError(f"ask for part of one GPU or for whole ones, not for {resources['GPU']:g}")
    placement = options.get("placement", "spread")
    if placement not in ("spread", "pack"):
        raise ValueError(f"placement must be 'spread' or 'pack', not {placement!r}")
    labels = check_labels(options.get("labels"))
    return Needs(resources, labels, placement == "pack", bool(options.get("wait_for_node")))
