import os
import subprocess
import sys

import psutil
import pytest

import runtime
from runtime.base import _hardware, _platform
from runtime.base._hardware import gpu_devices, node_resources

GIB = 1024**3
TOTAL = psutil.virtual_memory().total

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="affinity and cgroups are Linux's")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Writes files into an empty machine of 16 CPUs."""
    monkeypatch.setattr(_platform, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)

    def write(files):
        for name, text in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text + "\n")
            path.chmod(0o700)

    return write


V1 = "5:cpuset:/other\n4:cpu,cpuacct:/a/b\n3:memory:/a/b\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cpus", "memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 16, TOTAL),
        ("0::/", {"cpu.max": "250000 100000", "memory.max": str(GIB)}, 2.5, GIB),
        ("0::/", {"cpu.max": "50000 100000"}, 1, TOTAL),
        ("0::/", {"cpu.max": "6400000 100000", "memory.max": str(2 * TOTAL)}, 16, TOTAL),
        (
            "0::/a/b",
            {
                "a/cpu.max": "200000 100000",
                "a/b/cpu.max": "400000 100000",
                "a/memory.max": "max",
                "a/b/memory.max": "4096",
                "a/sibling/memory.max": "1",
            },
            2,
            4096,
        ),
        ("0::/../outside", {"cpu.max": "200000 100000"}, 16, TOTAL),
        (
            V1,
            {
                "cpu/a/b/cpu.cfs_quota_us": "-1",
                "cpu/a/b/cpu.cfs_period_us": "100000",
                "cpu/a/cpu.cfs_quota_us": "150000",
                "cpu/a/cpu.cfs_period_us": "50000",
                "memory/a/b/memory.limit_in_bytes": "9223372036854771712",
                "memory/a/memory.limit_in_bytes": str(GIB),
            },
            3,
            GIB,
        ),
        # A container with no cgroup namespace has its own folder at the top.
        (V1, {"memory/memory.limit_in_bytes": str(GIB)}, 16, GIB),
    ],
)
def test_cgroups_limit_cpus_and_memory(machine, membership, files, cpus, memory):
    machine({"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{name}": files[name] for name in files}})
    assert node_resources(None, None) == {"CPU": cpus, "memory": memory}


def test_given_amounts_win_and_zero_turns_off(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    assert node_resources(None, {"memory": "8GiB", "a": 1}) == {
        "CPU": 16,
        "GPU": 2,
        "a": 1,
        "memory": 8 * GIB,
    }
    assert node_resources(32, {"CPU": 1, "GPU": 0, "memory": 0}) == {"CPU": 32}
    assert node_resources(0, {"GPU": 1, "memory": 0}) == {"GPU": 1}


@pytest.mark.parametrize(
    ("listed", "devices"),
    [
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("3, 1", ("3", "1")),
        ("2,-1,0", ("2",)),
        ("GPU-8932f937,MIG-c6d4f1ef-42e4", ("GPU-8932f937", "MIG-c6d4f1ef-42e4")),
    ],
)
def test_cuda_visible_devices_is_honoured(machine, monkeypatch, listed, devices):
    machine({"bin/nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'"})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert gpu_devices(node_resources(None, None)) == devices


def test_only_gpus_with_a_device_file_count(machine):
    entry = "proc/driver/nvidia/gpus/0000:0{}:00.0/information"
    machine({entry.format(minor): f"Model: \t A\nDevice Minor: \t {minor}" for minor in range(4)})
    machine({"dev/nvidia1": "", "dev/nvidia3": ""})
    assert gpu_devices(node_resources(None, None)) == ("0", "1")


@pytest.mark.parametrize(
    ("script", "count"),
    [("echo 'GPU 0: A\n  MIG 1g Device 0\nGPU 1: A'", 2), ("echo 'GPU is lost'; exit 9", None)],
)
def test_nvidia_smi_is_the_fallback(machine, script, count):
    machine({"bin/nvidia-smi": f"#!/bin/sh\n{script}"})
    assert node_resources(None, None).get("GPU") == count


@pytest.mark.parametrize(
    ("given", "devices"), [("MIG-a,MIG-b", ("MIG-a", "MIG-b")), ("all", ("0",)), ("void", ("0",))]
)
def test_a_container_offers_the_devices_that_it_was_given_by_name(machine, monkeypatch, given, devices):
    machine({"bin/nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'"})
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", given)
    assert gpu_devices(node_resources(None, None)) == devices


def test_a_hung_nvidia_smi_means_no_gpus(machine, monkeypatch):
    monkeypatch.setattr(_hardware, "_NVIDIA_SMI_SECONDS", 0.1)
    machine({"bin/nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'; exec /bin/sleep 600"})
    assert "GPU" not in node_resources(None, None)


@pytest.mark.parametrize(("count", "message"), [(0.5, "whole number"), (3, "CUDA_VISIBLE_DEVICES lists 2")])
def test_impossible_gpu_counts_are_refused(machine, monkeypatch, count, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(runtime.ConfigError, match=message):
        node_resources(None, {"GPU": count})


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--labels", "zone=a", "not a JSON object"),
        ("--labels", '{"zone": 1}', "text to text"),
        ("--resources", '{"GPU": 1.5}', "whole number"),
    ],
)
def test_start_explains_bad_options(tmp_path, option, value, message):
    result = subprocess.run(
        [sys.executable, "-m", "runtime", "start", "--port", "0", "--http-port", "0", option, value],
        env={**os.environ, "RUNTIME_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
