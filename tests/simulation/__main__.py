"""python -m tests.simulation SEED, or FIRST:END for a range that stops before END."""

import argparse
import itertools
import math
import os
import signal
import sys
import time
from collections import Counter
from contextlib import closing, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

_MEMORY_FOLDER = Path("/dev/shm")
_PROGRESS_EVERY = 100


def seed_range(text: str) -> range:
    first, colon, end = text.partition(":")
    seeds = range(int(first), int(end) if colon else int(first) + 1)
    if not seeds or seeds[0] < 0:
        raise ValueError(text)
    return seeds


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    from tests.simulation.runner import run_seeds, warm_up
    from tests.simulation.sabotage import SABOTAGE
    from tests.simulation.site_workload import ALL_ROLES

    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seeds", type=seed_range, help="17, or 0:10000")
    parser.add_argument("-j", "--processes", type=count, default=1, help="how many seeds run at once")
    parser.add_argument("-x", "--first-failure", action="store_true", help="stop at the first failure")
    parser.add_argument("--digests", action="store_true", help="print a digest of each seed's history")
    parser.add_argument("--sabotage", choices=SABOTAGE, help="break this mechanism first")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no seed after this long")
    parser.add_argument("--role", choices=ALL_ROLES, help="play only this role")
    options = parser.parse_args()
    is_replay = len(options.seeds) == 1
    flags = "".join(
        f" --{name} {value}" for name in ("sabotage", "role") if (value := getattr(options, name))
    )
    roles = [options.role] if options.role else ALL_ROLES

    faults, failed, done, operations, turns, began = Counter(), [], 0, 0, 0, time.monotonic()
    seeds = itertools.takewhile(lambda _: time.monotonic() - began < 60 * options.minutes, options.seeds)
    with TemporaryDirectory(dir=_MEMORY_FOLDER if os.access(_MEMORY_FOLDER, os.W_OK) else None) as folder:
        warm_up(Path(folder))
        with (
            SABOTAGE[options.sabotage]() if options.sabotage else nullcontext(),
            closing(run_seeds(seeds, roles, options.processes, Path(folder))) as results,
        ):
            for result in results:
                done, operations, turns = done + 1, operations + result.operations, turns + result.turns
                faults += result.faults
                if is_replay:
                    print(*result.history, sep="\n")
                if is_replay or options.digests:
                    print(
                        f"seed {result.seed}: digest {result.digest}, {result.seconds:.2f} simulated seconds"
                    )
                if result.breaches:
                    failed.append(result.seed)
                    print(f"seed {result.seed} FAILED; replay it with: {parser.prog} {result.seed}{flags}")
                    for breach in result.breaches if is_replay else result.breaches[:3]:
                        lines = str(breach).splitlines()
                        print(" ", breach if is_replay or len(lines) == 1 else f"{lines[0]} ... {lines[-1]}")
                    if options.first_failure:
                        break
                if done % _PROGRESS_EVERY == 0:
                    seconds = time.monotonic() - began
                    print(f"{done} of {len(options.seeds)} seeds in {seconds:.0f} s, {len(failed)} failed")

    times = os.times()
    for kind, number in sorted(faults.items()):
        print(f"{number:8} {kind}")
    print(
        f"{done} seeds, {operations} operations, {turns} keyed turns committed, {faults.total()} faults, "
        f"{(times.children_user + times.children_system) / max(done, 1):.2f} CPU seconds a seed"
    )
    print(f"{len(failed)} failed:", *sorted(failed)) if failed else print("none failed")
    return int(bool(failed))


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main())
