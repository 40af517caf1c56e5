"""Making a node's pod from the user's template, and telling from a pod's status whether it has failed."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import yaml
from lightkube.models.core_v1 import ContainerStatus
from lightkube.resources.core_v1 import Pod

from runtime.base._settings import ConfigError
from runtime.base._text import one_line
from runtime.base._tls import FILE_VARIABLES

_NODE_CONTAINER = "node"
_TOKEN_VARIABLE = "RUNTIME_TOKEN"
_TLS_VOLUME = "runtime-tls"
_TLS_FOLDER = "/var/run/secrets/runtime-tls"
_PORTS = {"http": 8000, "grpc": 9000}
_GPU_RESOURCE = re.compile(r"nvidia\.com/.+|.+/gpu")
"""Whole GPUs, MIG slices and shared GPUs each have a resource name of their own."""
# An unschedulable pod is not among these, since Kubernetes may be adding a machine for it.
_FATAL_WAITING_REASONS = {
    "CreateContainerConfigError",
    "ErrImageNeverPull",
    "ImagePullBackOff",
    "InvalidImageName",
}


class Template:
    def __init__(self, path: Path) -> None:
        try:
            self._document = _read_pod(path)
            _check_node_pod(self._document)
        except (ValueError, msgspec.ValidationError) as error:  # Early versions keep these apart.
            raise ConfigError(f"template {path}: {one_line(str(error))}") from None

    @property
    def names_tls_files(self) -> bool:
        """Whether the template brings its own TLS files, such as a certificate for each pod."""
        return any(each["name"] in FILE_VARIABLES for each in _node_container(self._document).get("env", ()))

    def check_gpus(self, node_type: str, offered: float) -> None:
        given = _gpus_of(_node_container(self._document))
        if given is not None and given < offered:
            raise ConfigError(
                f"[node_types.{node_type}] offers {offered:g} GPU, but its template asks Kubernetes for "
                f"{given:g}; make them the same."
            )

    def fill(
        self,
        name: str,
        labels: Mapping[str, str],
        command: list[str],
        resources: Mapping[str, float],
        token_secret: str,
        tls_secret: str | None = None,
    ) -> Any:
        pod = copy.deepcopy(self._document)
        metadata = pod.setdefault("metadata", {})
        metadata["name"] = name
        metadata.setdefault("labels", {}).update(labels)
        # The autoscaler replaces a dead node, and backs off if that keeps happening.
        pod["spec"]["restartPolicy"] = "Never"
        container = _node_container(pod)
        # Kubernetes would expand $(NAME) in a label.
        container.setdefault("command", []).extend(word.replace("$", "$$") for word in command)
        _open_ports(container, "HTTP" if tls_secret is None else "HTTPS")
        secret = {"secretKeyRef": {"name": token_secret, "key": "token"}}
        container.setdefault("env", []).append({"name": _TOKEN_VARIABLE, "valueFrom": secret})
        if tls_secret is not None and not self.names_tls_files:
            _mount_tls(pod, tls_secret)
        _add_resource_requests(container, resources)
        _hide_others_gpus(container)
        return Pod.from_dict(pod)


def failure_of(pod: Pod) -> str | None:
    if (status := pod.status) is None:
        return None
    if status.phase == "Failed" and status.reason:
        return _join_reasons("its pod failed", status.reason, status.message)
    for container in [*(status.initContainerStatuses or ()), *(status.containerStatuses or ())]:
        if failure := _container_failure(container):
            return failure
    return f"its pod {status.phase.lower()}" if status.phase in ("Failed", "Succeeded") else None


def _container_failure(container: ContainerStatus) -> str | None:
    if (state := container.state) is None:
        return None
    if (wait := state.waiting) and wait.reason in _FATAL_WAITING_REASONS:
        return _join_reasons(f"its container {container.name} cannot start", wait.reason, wait.message)
    # A sidecar would keep the pod running without its node.
    if (end := state.terminated) and container.name == _NODE_CONTAINER:
        return _join_reasons(f"its container exited with code {end.exitCode}", end.reason, end.message)
    return None


def _join_reasons(*parts: str | None) -> str:
    return one_line(": ".join(filter(None, parts)))[:500]


def _open_ports(container: dict[str, Any], scheme: str) -> None:
    """Serve on ports that a Service can name, and tell Kubernetes when to send requests there."""
    ports = container.setdefault("ports", [])
    for name, number in _PORTS.items():
        if all(each.get("name") != name for each in ports):
            ports.append({"name": name, "containerPort": number})
        port = next(each for each in ports if each.get("name") == name)
        container["command"] += [f"--{name}-port", str(port["containerPort"])]
    request = {"path": "/-/ready", "port": "http", "scheme": scheme}
    probe = {"httpGet": request, "periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 2}
    container.setdefault("readinessProbe", probe)


def _mount_tls(pod: dict[str, Any], secret: str) -> None:
    container = _node_container(pod)
    pod["spec"].setdefault("volumes", []).append({"name": _TLS_VOLUME, "secret": {"secretName": secret}})
    mount = {"name": _TLS_VOLUME, "mountPath": _TLS_FOLDER, "readOnly": True}
    container.setdefault("volumeMounts", []).append(mount)
    for variable, file in zip(FILE_VARIABLES, ("ca.crt", "tls.crt", "tls.key"), strict=True):
        container["env"].append({"name": variable, "value": f"{_TLS_FOLDER}/{file}"})


def _add_resource_requests(container: dict[str, Any], resources: Mapping[str, float]) -> None:
    """Ask Kubernetes for what the node will offer, where the template does not say."""
    written = container.setdefault("resources", {})
    mentioned = {*written.get("requests", ()), *written.get("limits", ())}
    if _gpus_of(container) is not None or written.get("claims"):
        mentioned.add("nvidia.com/gpu")
    for ours, kind, theirs, scale, unit in (
        ("CPU", "requests", "cpu", 1000, "m"),
        ("memory", "limits", "memory", 1, ""),
        ("GPU", "limits", "nvidia.com/gpu", 1, ""),
    ):
        if ours in resources and theirs not in mentioned:
            written.setdefault(kind, {})[theirs] = f"{math.ceil(round(resources[ours] * scale, 4))}{unit}"


def _gpus_of(container: dict[str, Any]) -> int | None:
    """Count the GPUs and slices that the container asks for. Return None if it mentions none."""
    written = container.get("resources", {})
    amounts = written.get("requests", {}) | written.get("limits", {})
    counts = [int(each) for name, each in amounts.items() if _GPU_RESOURCE.fullmatch(name) and each.isdigit()]
    return sum(counts) if counts else None


def _hide_others_gpus(container: dict[str, Any]) -> None:
    """NVIDIA's images set this variable to "all", which shows the host's GPUs to a pod that has none."""
    name = "NVIDIA_VISIBLE_DEVICES"
    has_own = _gpus_of(container) or container["resources"].get("claims")
    if not has_own and all(each["name"] != name for each in container["env"]):
        container["env"].append({"name": name, "value": "void"})


def _read_pod(path: Path) -> dict[str, Any]:
    try:
        document = _normalize(yaml.safe_load(path.read_bytes()))
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror}); name a YAML file of one Pod.") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not one YAML document ({error}); mend it.") from None
    if not isinstance(document, dict) or document.get("kind") != "Pod" or "spec" not in document:
        raise ValueError("it is not a Pod; it needs `kind: Pod` and a `spec`.")
    # The client's model drops what it does not know, and the API server would never see the typo.
    for field in _dropped_fields(document, Pod.from_dict(document).to_dict(), ""):
        raise ValueError(f"a Pod has no {field}; correct it, or upgrade lightkube-models if it is new.")
    return document


def _check_node_pod(pod: dict[str, Any]) -> None:
    container = _node_container(pod)
    if "namespace" in pod.get("metadata", {}):
        raise ValueError("it has a namespace; move that to [provider].")
    # The client's model lets these through, and then the API server would refuse every launch.
    for kind in "labels", "annotations":
        for name, value in pod.get("metadata", {}).get(kind, {}).items():
            if not (isinstance(name, str) and isinstance(value, str)):
                raise ValueError(f"metadata.{kind}.{name} is not text; put its name and value in quotes.")
    if pod["spec"].get("restartPolicy", "Never") != "Never":
        raise ValueError("the autoscaler replaces dead nodes; remove restartPolicy.")
    if not container.get("image"):
        raise ValueError("the container has no image; name one with trio-actors installed.")
    if "args" in container:
        raise ValueError("`runtime start` is added to the container's command; remove args.")
    ports = container.get("ports", ())
    for name, number in _PORTS.items():
        if all(each.get("name") != name for each in ports):
            for other in (each for each in ports if each["containerPort"] == number and "name" in each):
                raise ValueError(
                    f"port {other['name']} takes {number}; add a port named {name} for the node."
                )
    if any(each["name"] == _TOKEN_VARIABLE for each in container.get("env", ())):
        raise ValueError(f"{_TOKEN_VARIABLE} comes from the Secret named by token_secret; remove it.")


def _node_container(pod: dict[str, Any]) -> Any:
    for container in pod["spec"]["containers"]:
        if container["name"] == _NODE_CONTAINER:
            return container
    raise ValueError(f"no container is named {_NODE_CONTAINER}; give that name to the one for the node.")


def _normalize(value: Any, key: str = "") -> Any:
    """Drop nulls and turn quantities into text. Kubernetes accepts both, but the client's model does not."""
    if isinstance(value, list):
        return [_normalize(each) for each in value]
    if not isinstance(value, dict):
        return value
    quantities = key in ("requests", "limits", "overhead")
    return {
        name: str(each) if quantities or name in ("sizeLimit", "divisor") else _normalize(each, name)
        for name, each in value.items()
        if each is not None
    }


def _dropped_fields(written: Any, kept: Any, path: str) -> Iterator[str]:
    if isinstance(written, list):
        for index, pair in enumerate(zip(written, kept, strict=True)):
            yield from _dropped_fields(*pair, f"{path}[{index}]")
    elif isinstance(written, dict):
        for name, value in written.items():
            field = f"{path}.{name}".removeprefix(".")
            yield from _dropped_fields(value, kept[name], field) if name in kept else [field]
