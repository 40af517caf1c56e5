"""The node agent's killing of workers under memory pressure."""

import subprocess
import sys

import pytest
import trio

import actors
import runtime
from runtime.base import _platform
from runtime.node._memory import Footprint, MemoryGuard, choose_victim
from tests.clusters import open_rig, wait_gone
from tests.runtime.cast import Counter

MIB = 1024**2


class Hog(actors.Actor):
    async def eat(self, mebibytes: int) -> None:
        self.food = b"x" * (mebibytes * MIB)
        await trio.sleep_forever()

    async def feed_subprocess(self, mebibytes: int) -> int:
        program = f"import time; food = b'x' * {mebibytes * MIB}; time.sleep(600)"
        self.child = subprocess.Popen([sys.executable, "-S", "-c", program])
        return self.child.pid


@pytest.mark.parametrize(
    ("workers", "excess", "victim"),
    [
        ({"small": (10, 0), "large": (50, 0)}, 1, "large"),
        ({"greedy": (30, 10), "entitled": (50, 60)}, 1, "greedy"),
        ({"a": (10, 0), "b": (20, 0)}, 30, "b"),
        ({"a": (10, 0), "b": (20, 0)}, 31, None),
        ({"a": (10, 0)}, 0, None),
        ({}, 1, None),
    ],
)
def test_whom_to_kill(workers, excess, victim):
    chosen = choose_victim([Footprint(name, *sizes) for name, sizes in workers.items()], excess)
    assert (chosen and chosen.worker) == victim


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Of 1,000 MiB, with 100 in use."""
    monkeypatch.setattr(_platform, "_ROOT", tmp_path)

    def write(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        files["proc/meminfo"] = "MemTotal:  1024000 kB\nMemFree:  1 kB\nMemAvailable:  921600 kB"
        for name, text in {**files, "proc/self/cgroup": membership}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V2 = {"memory.max": 500, "memory.current": 490, "memory.stat": "active_file 30\ninactive_file 60"}
V1 = {
    "memory/a/memory.limit_in_bytes": 500,
    "memory/a/memory.usage_in_bytes": 490,
    "memory/a/memory.stat": "inactive_file 1\ntotal_active_file 30\ntotal_inactive_file 60",
    "memory/a/b/memory.limit_in_bytes": 2**63 - 4096,
    "memory/a/b/memory.usage_in_bytes": 7,
}


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("membership", "files", "levels"),
    [
        ("0::/", V2, [(400, 500)]),
        ("3:memory:/a/b", V1, [(400, 500)]),
        ("0::/", V2 | {"memory.max": "max"}, []),
    ],
)
def test_each_cgroup_with_a_limit_is_a_level_and_cached_files_do_not_count(
    machine, membership, files, levels
):
    machine(membership, files)
    assert _platform.memory_levels() == [(100 * MIB, 1000 * MIB), *levels]


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(("threshold", "kills"), [(0.95, False), (0.7, True), (1, False)])
async def test_the_threshold_is_a_share_of_the_cgroups_limit(machine, threshold, kills):
    machine("0::/", V2 | {"memory.current": 700 if threshold == 1 else 490})
    causes = []

    class Agent:
        async def list_processes(self):
            return [("worker", process.pid, 0)]

        async def kill_now(self, id, cause):
            causes.append(cause)

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as process:
        await MemoryGuard(Agent(), runtime.Settings(memory_threshold=threshold))._enforce_limits()
    assert ["the node had used 80% of its" in str(cause) for cause in causes] == [True] * kills


@pytest.mark.parametrize(("used_afterwards", "victims"), [(100, []), (990, ["bystander"])])
async def test_nobody_is_killed_for_memory_that_was_freed_as_the_workers_were_measured(
    monkeypatch, used_afterwards, victims
):
    levels, killed = [(990, 1000)], []

    def measure(groups):
        levels[0] = used_afterwards, 1000
        return {1: 0, 2: 50}

    class Agent:
        async def list_processes(self):
            return [("culprit", 1, 0), ("bystander", 2, 0)]

        async def kill_now(self, id, cause):
            killed.append(id)

    monkeypatch.setattr(_platform, "memory_levels", lambda: levels)
    monkeypatch.setattr(_platform, "memory_of_groups", measure)
    await MemoryGuard(Agent(), runtime.Settings())._enforce_limits()
    assert killed == victims


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize("limit", [512 * MIB, 1024 * MIB, 4096 * MIB])
@pytest.mark.parametrize("delay", [0, 0.03, 0.06, 0.09])
async def test_in_a_pod_the_agent_is_quicker_than_the_kernel_which_would_kill_everything(
    machine, monkeypatch, autojump_clock, limit, delay
):
    machine("0::/", {"memory.oom.group": 1})
    killed = trio.Event()

    def used():
        return limit // 2 + int(max(0, trio.current_time() - delay) * 2048 * MIB)

    class Agent:
        async def list_processes(self):
            await trio.sleep(0.03)
            return [("hog", 1, 0)]

        async def kill_now(self, id, cause):
            killed.set()

    monkeypatch.setattr(_platform, "memory_levels", lambda: [(used(), limit)])
    monkeypatch.setattr(_platform, "memory_of_groups", lambda groups: {1: limit})
    async with MemoryGuard(Agent(), runtime.Settings()).lifespan():
        await killed.wait()
        assert used() < limit


async def test_a_worker_that_takes_too_much_is_killed_alone_and_the_cause_says_so(tmp_path, no_leaks):
    async with (
        open_rig(tmp_path / "home", {"CPU": 1}, worker_memory_limit="250 MiB") as rig,
        rig.connect() as cluster,
    ):
        bystander, hog = await cluster.spawn(Counter), await cluster.spawn(Hog, restart="permanent")
        with pytest.raises(actors.ActorDied, match="out of memory.*worker_memory_limit, 250 MiB") as caught:
            await hog.eat(250)
        assert isinstance(caught.value.cause, actors.OutOfMemory)

        child = await hog.feed_subprocess(250)
        assert isinstance(await actors.wait_dead(hog, 2), actors.OutOfMemory)
        await wait_gone(child)
        assert await bystander.add() == 1


@pytest.mark.parametrize("value", [0, 1.5, 95, "95%", True])
def test_a_threshold_that_is_not_a_share_is_refused(value):
    with pytest.raises(runtime.ConfigError, match="memory_threshold.*like 0.9"):
        runtime.Settings(memory_threshold=value)
