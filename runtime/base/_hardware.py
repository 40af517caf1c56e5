"""Detecting the CPUs, GPUs and memory that a node offers."""

import itertools
import os
import re
import subprocess
from collections.abc import Callable, Mapping

from runtime.base import _platform
from runtime.base._resources import Resources, check_resources
from runtime.base._settings import ConfigError

_NVIDIA_SMI_SECONDS = 5.0
_DEVICE = re.compile(r"[0-9]+|(GPU|MIG)-\S+")


def node_resources(cpus: float | None, resources: Mapping[str, float | str] | None) -> Resources:
    """Return what the node offers. A given amount replaces the detected one, and 0 leaves a resource out."""
    check_resources(resources)
    given = {**(resources or {}), **({} if cpus is None else {"CPU": cpus})}
    detectors: dict[str, Callable[[], float]] = {
        # Under a quota of less than one CPU, a task with the default reservation would never fit.
        "CPU": lambda: max(1, _platform.usable_cpus()),
        "GPU": _count_gpus,
        "memory": _platform.usable_memory,
    }
    detected = {name: detect() for name, detect in detectors.items() if name not in given}
    offered = check_resources({**detected, **given})
    _check_gpus(offered.get("GPU", 0.0))
    return offered


def gpu_devices(resources: Resources) -> tuple[str, ...]:
    """Return CUDA's name for each of the GPUs that this node offers."""
    count, visible = int(resources.get("GPU", 0)), _visible_devices()
    return tuple(map(str, range(count)) if visible is None else visible[:count])


def known_gpus(at_least: int) -> list[str]:
    """Return CUDA's names for the GPUs that this process may use, or an empty list if it can find none."""
    if (visible := _visible_devices()) is not None:
        return visible
    found = _count_gpus()
    return [str(number) for number in range(max(found, at_least) if found else 0)]


def _check_gpus(count: float) -> None:
    if not count.is_integer():
        raise ConfigError(f"A node offers a whole number of GPUs, not {count:g}; work can ask for fractions.")
    if (visible := _visible_devices()) is not None and count > len(visible):
        variable = (
            "CUDA_VISIBLE_DEVICES" if "CUDA_VISIBLE_DEVICES" in os.environ else "NVIDIA_VISIBLE_DEVICES"
        )
        raise ConfigError(
            f"The node is to offer {count:g} GPU, but {variable} lists {len(visible)}; "
            "offer fewer, or change the variable."
        )


def _visible_devices() -> list[str] | None:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        # Kubernetes names a container's own devices here. A privileged one can see the host's others too.
        given = os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
        return given if all(each.startswith(("GPU-", "MIG-")) for each in given) else None
    # CUDA stops at the first entry that is not a device, such as -1.
    return list(dict.fromkeys(itertools.takewhile(_DEVICE.fullmatch, map(str.strip, listed.split(",")))))


def _count_gpus() -> int:
    if (visible := _visible_devices()) is not None:
        return len(visible)
    return _platform.nvidia_gpu_count() or _ask_nvidia_smi()


def _ask_nvidia_smi() -> int:
    """Count GPUs with nvidia-smi. WSL and some sandboxes have GPUs that /proc does not list."""
    try:
        listing = subprocess.check_output(
            ["nvidia-smi", "--list-gpus"],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_NVIDIA_SMI_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())
