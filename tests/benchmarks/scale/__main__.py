"""How cost grows from the usual size to ten times it: `python -m tests.benchmarks.scale [TRIAL...]`.

Each size of each trial has a process and a cluster of its own, and checks its replies. A figure is for
one unit of work, so a growth of 1x means that the whole cost is in proportion to the size.
"""

import argparse
import json
import resource
import subprocess
import sys
from pathlib import Path

import trio

from runtime import Settings
from tests.benchmarks.scale import head, nodes, trials
from tests.benchmarks.scale.meter import Meter

TRIALS = {
    "actors": (trials.in_process_actors, "in-process actors", 10_000, 100_000),
    "workers": (trials.workers, "worker processes", 50, 500),
    "replicas": (trials.replicas, "replicas", 10, 100),
    "calls": (trials.calls, "calls in flight", 1_000, 10_000),
    "tasks": (trials.queued_tasks, "queued tasks", 10_000, 100_000),
    "connections": (trials.connections, "HTTP connections", 100, 1_000),
    "bytes": (trials.bytes_argument, "MiB of bytes in an argument", 100, 1_024),
    "array": (trials.array_argument, "MiB of array in an argument", 100, 1_024),
    "nodes": (nodes.nodes, "simulated nodes", 100, 1_000),
    "head": (head.head, "simulated nodes with five replicas each", 100, 1_000),
}
TARGETS = [
    ("workers", "an idle one, each second: workers CPU, ms", 0.3),
    ("replicas", "an idle one, each second: workers CPU, ms", 0.3),
    ("replicas", "an idle one, each second: head CPU, ms", 0.2),
    ("head", "an idle replica, with its share of a node, each second: head CPU, ms", 0.2),
]
"""The most that a row of a trial should show at the larger size."""
GROWTH_TARGETS = [
    ("workers", f"kill one, all at once: {role} CPU, ms", 1.3) for role in ("client", "head", "node")
]
LIMITS = {
    "an idle one: KB": 10,
    "an idle one that has been called: KB": 10,
    **{f"peak memory of the {role}, in payloads": 3 for role in ("client", "worker", "others")},
    "the longest gap between one's heartbeats: s": Settings().node_timeout,
}
"""For the larger size."""
_BY_DEFAULT = [name for name in TRIALS if name != "tasks"]
_USUAL_DESCRIPTOR_LIMIT = 1024
_LONGEST_SECONDS = 300


def measure(name, size, heartbeat):
    meter = Meter(heartbeat_seconds=heartbeat)

    async def run():
        with trio.fail_after(_LONGEST_SECONDS):
            await TRIALS[name][0](meter, size)

    trio.run(run)
    return meter.rows


def measure_apart(name, size, heartbeat):
    command = [sys.executable, "-m", __package__, name, "--json", "--sizes", str(size)]
    command += ["--heartbeat", str(heartbeat)]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def show(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def table_lines(name, sizes, usual, large):
    yield f"| **{sizes[0]:,} and {sizes[1]:,} {TRIALS[name][1]}** | | | |"
    for row, figure in usual.items():
        growth = f"{large[row] / figure:.1f}x" if figure > 0 else ""
        yield f"| {row} | {show(figure)} | {show(large[row])} | {growth} |"


def target_lines(figures):
    """`figures` has the rows at both sizes, for each trial that ran."""
    for targets, unit in (TARGETS, ""), (GROWTH_TARGETS, "x"):
        for name, row, most in targets:
            if name in figures:
                usual, large = figures[name]
                found = large[row] / usual[row] if unit else large[row]
                verdict = "met" if found <= most else "missed"
                yield f"| {name}: {row} | {show(found)}{unit} | {most:g}{unit} | {verdict} |"


def over_limits(rows):
    return [row for row, figure in rows.items() if figure > LIMITS.get(row, figure)]


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    parser.add_argument(
        "trials", nargs="*", metavar="TRIAL", help=f"any of {', '.join(TRIALS)} (all but tasks)"
    )
    parser.add_argument("--sizes", nargs="+", type=int, metavar="N", help="two, in place of a trial's own")
    parser.add_argument(
        "--heartbeat",
        type=float,
        default=1,
        metavar="SECONDS",
        help="for workers and nodes; with 100, the cost of the idle is left out of the other figures",
    )
    parser.add_argument("--json", action="store_true", help="run one size of one trial in this process")
    options = parser.parse_args()
    if unknown := set(options.trials) - TRIALS.keys():
        parser.error(f"there is no trial {min(unknown)!r}; the trials are {', '.join(TRIALS)}")
    if options.json:
        if len(options.trials) != 1 or len(options.sizes or ()) != 1:
            parser.error("--json needs one trial and one size")
        print(json.dumps(measure(*options.trials, *options.sizes, options.heartbeat)))
        return
    if options.sizes and (len(options.sizes) != 2 or min(options.sizes) < 1):
        parser.error("--sizes needs two numbers above zero")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(_USUAL_DESCRIPTOR_LIMIT, hard), hard))
    print("| For each | Usual | Ten times | Growth |\n|---|---|---|---|")
    failed, found = [], {}
    for name in options.trials or _BY_DEFAULT:
        sizes = options.sizes or TRIALS[name][2:]
        try:
            figures = found[name] = [measure_apart(name, size, options.heartbeat) for size in sizes]
        except subprocess.CalledProcessError:
            failed.append(name)
        else:
            print(*table_lines(name, sizes, *figures), sep="\n", flush=True)
            failed += [f"{name} ({row} is over {LIMITS[row]:g})" for row in over_limits(figures[1])]
    if lines := list(target_lines(found)):
        print("\n| Target | Found | At most | |\n|---|---|---|---|", *lines, sep="\n")
    if failed:
        sys.exit(f"these trials failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
