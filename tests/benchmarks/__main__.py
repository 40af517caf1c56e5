"""Measure us beside our peers: `python -m tests.benchmarks [SUITE ...]`. See docs/performance.md."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.benchmarks.targets import LIMITS, OURS, is_met, measure_targets
from tests.benchmarks.timing import MARK

ROOT = Path(__file__).parents[2]
# That mode calls replicas over gRPC, with a size limit below our largest payload.
RAY_TUNED = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**26)}
RAY_HAPROXY = {**RAY_TUNED, "RAY_SERVE_ENABLE_HA_PROXY": "1"}

# For each contestant, its module and the variables that it gets.
SUITES = {
    "calls": {
        OURS: ("ours", {}),
        "Ray": ("with_ray", {}),
        "xoscar": ("with_xoscar", {}),
        "Monarch": ("with_monarch", {}),
        "Dask": ("with_dask", {}),
    },
    "values": {OURS: ("ours", {}), "Ray": ("with_ray", {})},
    "environments": {
        OURS: ("ours", {}),
        "Ray, pip": ("with_ray", {"BENCHMARK_INSTALLER": "pip"}),
        "Ray, uv": ("with_ray", {"BENCHMARK_INSTALLER": "uv"}),
    },
    "serving": {
        OURS: ("ours", {}),
        "Ray Serve": ("with_ray_serve", {}),
        "Ray Serve, tuned": ("with_ray_serve", RAY_TUNED),
        "Ray Serve, HAProxy": ("with_ray_serve", RAY_HAPROXY),
        "LitServe": ("with_litserve", {}),
    },
    "apps": {
        OURS: ("ours", {}),
        "uvicorn": ("web_app", {}),
        "Ray Serve": ("with_ray_serve", {}),
        "Ray Serve, HAProxy": ("with_ray_serve", RAY_HAPROXY),
    },
    "embedding": {OURS: ("ours", {}), "Ray Serve, HAProxy": ("with_ray_serve", RAY_HAPROXY)},
    "keyed": {
        OURS: ("our_keyed", {}),
        f"{OURS}, Postgres": ("our_keyed", {"BENCHMARK_STORE": "postgres"}),
        "Restate": ("with_restate", {}),
    },
    "keys": {OURS: ("our_keyed", {})},
}
RESTATE = "@restatedev/restate-server-linux-x64"

# A network with only loopback, so that nobody can look for anything outside; and its own process
# ids, so that nothing outlives the run.
ISOLATED = [
    *(
        "unshare",
        *(["--map-root-user"] if os.geteuid() else []),
        "--net",
        "--pid",
        "--kill-child",
        "--mount-proc",
    ),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]


def install_peers(folder, only="", also=()):
    """`only` is a prefix of the names that are wanted, or a tuple of them. `also` has more packages."""
    if not (folder / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    lines = Path(__file__).with_name("peers.txt").read_text().splitlines()
    wanted = [line for line in lines if line.startswith(only) and not line.startswith("#")]
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", *wanted, *also], check=True)
    return folder / "bin/python"


def fetch_inputs(suite, peers):
    """What a suite needs from the network, which contestants do not have, as their variables."""
    if suite == "environments":
        download = [peers / "bin/python", "-m", "pip", "download", "-q", "--no-deps", "emoji==2.14.1"]
        subprocess.run([*download, "--dest", peers / "wheels"], check=True)
        return {"BENCHMARK_WHEEL": str(next(peers.glob("wheels/emoji-2.14.1-*.whl")))}
    if suite == "embedding":
        from examples.embed import MODEL, MODEL_FILES, fetch

        _, tokenizer = (fetch(MODEL, file) for file in MODEL_FILES)
        return {"BENCHMARK_MODEL": str(Path(tokenizer).parent)}
    if suite == "keyed":
        npm = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", peers, f"{RESTATE}@1.8.1"]
        subprocess.run(npm, check=True)
        return {"BENCHMARK_RESTATE": str(peers / "node_modules" / RESTATE / "bin/restate-server")}
    return {}


def run_contestant(command, suite, module, variables, seconds):
    """Its value for each row."""
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks cloud metadata services, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            **variables,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PYTHONPATH": str(ROOT),
            "BENCHMARK_PYTHON": sys.executable,
            "BENCHMARK_SECONDS": str(seconds),
            "BENCHMARK_BEGAN": str(time.time()),
        }
        done = subprocess.run(
            [*command, "-m", f"tests.benchmarks.{module}", suite],
            env=environment,
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=300 + 100 * seconds,
        )
    if done.returncode:
        raise RuntimeError(f"{module} failed:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}")
    return dict(
        json.loads(line.removeprefix(MARK)) for line in done.stdout.splitlines() if line.startswith(MARK)
    )


def show(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_table(results, names):
    """Each cell is a median with its range; a peer's ends with ours as a multiple of theirs."""
    print(f"\n| | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for row, by_name in results.items():
        cells = []
        for name in names:
            if not (values := by_name.get(name)):
                cells.append("")
                continue
            median = statistics.median(values)
            ours = by_name.get(OURS)
            ratio = ""
            if name != OURS and ours and median:
                multiple = statistics.median(ours) / median
                ratio = f", {multiple:.0f}x" if multiple >= 10 else f", {multiple:.2g}x"
            cells.append(f"{show(median)} ({show(min(values))} to {show(max(values))}){ratio}")
        print(f"| {row} | {' | '.join(cells)} |")


def print_targets(results):
    print("\n| Row | Peer | Target | Measured | |\n|---|---|---|---|---|")
    for target, ratio in measure_targets(results):
        aim = f"{'at least' if target.more_is_better else 'at most'} {target.multiple:.2g}x"
        verdict = "met" if is_met(target, ratio) else "**missed**"
        print(f"| {target.row} | {target.peer} | {aim} | {ratio:.3g}x | {verdict} |")
    for row, by_name in results.get("keys", {}).items():
        if row in LIMITS:
            median = statistics.median(by_name[OURS])
            verdict = "met" if median <= LIMITS[row] else "**missed**"
            print(f"| {row} | | at most {LIMITS[row]:,} | {show(median)} | {verdict} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=list(SUITES), help=f"of {', '.join(SUITES)}; by default all"
    )
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contestant takes")
    parser.add_argument("--seconds", type=float, default=2, help="length of each timed loop")
    parser.add_argument("--peers", type=Path, default=ROOT / ".venv/peers", help="the peers' own environment")
    parser.add_argument("--output", type=Path, default=ROOT / "build/benchmarks", help="for JSON and a chart")
    options = parser.parse_args()
    if unknown := set(options.suites) - SUITES.keys():
        parser.error(f"there is no suite {min(unknown)!r}")
    only = ("restate", "granian", "matplotlib") if set(options.suites) <= {"keyed", "keys"} else ""
    peers_python = install_peers(options.peers.absolute(), only)
    pythons = dict.fromkeys(options.suites, peers_python)
    if "environments" in pythons:
        # Ray copies the environment that it runs in, and should not have to copy the other peers.
        pythons["environments"] = install_peers(Path(f"{options.peers.absolute()}-ray"), ("ray", "uv"))
    if "values" in pythons:
        # xoscar imports torch if it can, which would count against its start and its memory.
        folder = Path(f"{options.peers.absolute()}-torch")
        pythons["values"] = install_peers(folder, ("ray", "pandas"), also=["torch", "psutil"])
    options.output.mkdir(parents=True, exist_ok=True)
    json_file = options.output.absolute() / "results.json"
    results = {suite: defaultdict(lambda: defaultdict(list)) for suite in options.suites}
    inputs = {suite: fetch_inputs(suite, options.peers.absolute()) for suite in options.suites}
    failures = []
    for round, suite in itertools.product(range(options.rounds), options.suites):
        for name, (module, variables) in SUITES[suite].items():
            print(turn := f"{suite}, round {round + 1}: {name}", file=sys.stderr)
            command = [*ISOLATED, sys.executable if name.startswith(OURS) else pythons[suite]]
            try:
                rows = run_contestant(command, suite, module, variables | inputs[suite], options.seconds)
            except (RuntimeError, subprocess.TimeoutExpired) as error:
                print(error, file=sys.stderr)
                failures.append(turn)
                continue
            for row, value in rows.items():
                results[suite][row][name].append(value)
            json_file.write_text(json.dumps(results, indent=2))

    for suite in options.suites:
        print_table(results[suite], SUITES[suite])
    print_targets(results)
    if any(measure_targets(results)):
        chart = [
            peers_python,
            "-m",
            "tests.benchmarks.chart",
            json_file,
            json_file.with_name("performance.svg"),
        ]
        subprocess.run(chart, cwd=ROOT, check=True)
    if failures:
        sys.exit(f"These turns failed, and are missing above: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
