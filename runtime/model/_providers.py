"""What the autoscaler and a provider of nodes exchange. `runtime.autoscaler.providers` exports these."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import field
from typing import Any

from actors.basics import dataclass

INSTANCE_LABEL = "runtime/instance"
NODE_TYPE_LABEL = "runtime/node-type"


@dataclass(frozen=True)
class NodeType:
    """One `[node_types.NAME]` table of cluster.toml."""

    name: str
    """Up to 40 lower-case letters, digits and inner hyphens."""
    resources: Mapping[str, float]
    """What each node of this type offers. Memory is in bytes."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels of each node, apart from the two that the autoscaler adds."""
    min: int = 0
    """The fewest nodes of this type that the autoscaler keeps."""
    max: int = 1
    """The most nodes of this type that the autoscaler runs."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The values of the table's other keys, which the provider declares in `node_type_keys`."""


def labels_of(node_type: NodeType, key: str | None = None) -> dict[str, str]:
    """Return the labels of every node of this type. With a `key`, add that instance's label."""
    return {**node_type.labels, NODE_TYPE_LABEL: node_type.name, **({INSTANCE_LABEL: key} if key else {})}


@dataclass(frozen=True)
class Instance:
    """A machine, pod or process that a provider has launched. `launch` was given its `key` and type."""

    key: str
    node_type: str
    failure: str | None = None
    """Why the instance has ended or can never start, if so. The autoscaler then terminates it."""


@dataclass(frozen=True)
class Invitation:
    """What a new node needs in order to join."""

    head_url: str
    """The head's URL. With wss://, the node needs RUNTIME_TLS_CA, RUNTIME_TLS_CERT and RUNTIME_TLS_KEY."""
    token: str = field(repr=False)
    """The cluster's token. Give it to the node as RUNTIME_TOKEN, and never in a command line."""

    def command(self, node_type: NodeType, key: str) -> list[str]:
        """Return the command that runs a node in the foreground, labelled for the autoscaler to find it."""
        others = {name: amount for name, amount in node_type.resources.items() if name != "CPU"}
        others.setdefault("GPU", 0)  # The node would otherwise offer those that it can see.
        return [
            *("runtime", "start", "--address", self.head_url, "--block"),
            *("--cpus", str(node_type.resources.get("CPU", 0))),
            *("--resources", json.dumps(others)),
            *("--labels", json.dumps(labels_of(node_type, key))),
        ]


class Provider(ABC):
    """The base class for a source of nodes, such as a cloud. Its methods may be slow, and run concurrently.

    A provider is constructed once to check cluster.toml, and again in the head, so its constructor must
    contact nothing. For a bad value, raise `runtime.ConfigError` with one line that names the key and the
    fix.
    """

    keys: Sequence[str] = ()
    """The keys that `[provider]` may have besides `type`. Any other key is refused."""
    node_type_keys: Sequence[str] = ()
    """The keys that a node type may have besides resources, labels, min and max."""
    path_keys: Sequence[str] = ()
    """The keys, of either kind, that name files. Their paths are resolved from the folder of cluster.toml."""

    def __init__(self, options: Mapping[str, Any], node_types: Sequence[NodeType]) -> None:
        self.options = options
        self.node_types = node_types

    def open(self, invitation: Invitation) -> AbstractAsyncContextManager[object]:
        """Return a context manager that surrounds all other calls. Its exit must leave instances running."""
        self.invitation = invitation
        return nullcontext()

    @abstractmethod
    async def launch(self, node_type: NodeType, key: str) -> None:
        """Start an instance that runs `invitation.command(node_type, key)`, unless one has this key.

        There is no need to wait for the boot. A key is a valid DNS label: the type's name and a random
        suffix.
        """

    @abstractmethod
    async def terminate(self, key: str) -> None:
        """End the instance and forget it. An unknown key is not an error."""

    @abstractmethod
    async def instances(self) -> list[Instance]:
        """List the instances that are not yet terminated, including those that an earlier head launched."""
