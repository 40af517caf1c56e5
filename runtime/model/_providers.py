"""What the autoscaler and a provider of nodes exchange. `runtime.autoscaler.providers` exports these."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

INSTANCE_LABEL = "runtime/instance"
NODE_TYPE_LABEL = "runtime/node-type"


@dataclass(frozen=True)
class NodeType:
    """One `[node_types.NAME]` table of cluster.toml."""

    name: str
    """Up to 40 lower-case letters, digits and inner hyphens."""
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    min: int = 0
    max: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)
    """Its keys that are among the provider's `node_type_keys`."""


def labels_of(node_type: NodeType, key: str | None = None) -> dict[str, str]:
    """Those that every node of the type has; with a `key`, those of that instance's node."""
    return {**node_type.labels, NODE_TYPE_LABEL: node_type.name, **({INSTANCE_LABEL: key} if key else {})}


@dataclass(frozen=True)
class Instance:
    """A machine, pod or process that a provider has launched."""

    key: str
    node_type: str
    failure: str | None = None
    """Why it has ended or can never start. The autoscaler then terminates it."""


@dataclass(frozen=True)
class Invitation:
    """What a new node needs in order to join."""

    head_url: str
    """If it begins with wss://, the node needs RUNTIME_TLS_CA, RUNTIME_TLS_CERT and RUNTIME_TLS_KEY."""
    token: str = field(repr=False)
    """To be given to the node as RUNTIME_TOKEN, and never in a command line."""

    def command(self, node_type: NodeType, key: str) -> list[str]:
        """Runs the node in the foreground, with the labels by which the autoscaler knows it."""
        others = {name: amount for name, amount in node_type.resources.items() if name != "CPU"}
        return [
            *("runtime", "start", "--address", self.head_url, "--block"),
            *("--cpus", str(node_type.resources.get("CPU", 0))),
            *("--resources", json.dumps(others)),
            *("--labels", json.dumps(labels_of(node_type, key))),
        ]


class Provider(ABC):
    """Launches and terminates instances. Its methods may be slow, and run concurrently.

    It is constructed once to check cluster.toml before anything starts, and again in the head. So the
    constructor contacts nothing, and raises `runtime.ConfigError` for a value that it cannot use, with
    one line that names the key and the fix.
    """

    keys: Sequence[str] = ()
    """The keys that `[provider]` may have beside `type`. Others are refused for you."""
    node_type_keys: Sequence[str] = ()
    """The same for a node type, beside resources, labels, min and max."""
    path_keys: Sequence[str] = ()
    """Those of either kind that name files. They are made absolute, from the folder of cluster.toml."""

    def __init__(self, options: Mapping[str, Any], node_types: Sequence[NodeType]) -> None:
        self.options = options
        self.node_types = node_types

    def open(self, invitation: Invitation) -> AbstractAsyncContextManager[object]:
        """The other methods are called only inside this. Leaving it must leave instances running."""
        self.invitation = invitation
        return nullcontext()

    @abstractmethod
    async def launch(self, node_type: NodeType, key: str) -> None:
        """Have `invitation.command(node_type, key)` run, unless there is an instance with this key.

        It need not wait for the boot. A key is a valid DNS label: the type's name and a random suffix.
        """

    @abstractmethod
    async def terminate(self, key: str) -> None:
        """End the instance and forget it. An unknown key is not an error."""

    @abstractmethod
    async def instances(self) -> list[Instance]:
        """All that are launched and not terminated, including by an earlier head of this cluster."""
