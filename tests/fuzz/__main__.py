"""Coverage-guided fuzzing of the decoders: `python -m tests.fuzz [--seconds N] [TARGET ...]`.

An input that finds a fault is written to tests/fuzz/findings, where the tests replay it.
"""

import argparse
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

CORPUS = Path(__file__).parents[2] / "build/fuzz"


def fuzz(name, seconds):
    """libFuzzer ends the process."""
    try:
        import atheris
    except ImportError:
        sys.exit("fuzzing needs atheris; run `pip install atheris`")
    with atheris.instrument_imports(include=["actors", "runtime"]):
        from tests.fuzz.targets import FINDINGS, TARGETS, starting_inputs

    (corpus := CORPUS / name).mkdir(parents=True, exist_ok=True)
    FINDINGS.mkdir(exist_ok=True)
    for number, data in enumerate(starting_inputs(name)):
        (corpus / f"start-{number}").write_bytes(data)
    options = {
        "max_total_time": seconds,
        "max_len": 8192,
        "timeout": 10,
        "rss_limit_mb": 1024,
        "artifact_prefix": f"{FINDINGS / name}-",
        "print_final_stats": 1,
    }
    arguments = [sys.argv[0], str(corpus), *(f"-{key}={value}" for key, value in options.items())]
    target = TARGETS[name]

    def mutate(data, max_size, seed):
        if seed % 2:
            with suppress(ValueError, TypeError, RecursionError):
                changed = target.mutate(data[target.prefix :], random.Random(seed))
                return (data[: target.prefix] + changed)[:max_size]
        return atheris.Mutate(data, max_size)

    atheris.Setup(arguments, target.run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="all, unless some are named")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.here:
        fuzz(*given.targets, given.seconds)

    # Not at the top: code is instrumented as it is first imported.
    from tests.fuzz.targets import TARGETS

    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)!r}; the targets are {', '.join(TARGETS)}")
    command = [sys.executable, "-m", "tests.fuzz", "--here", f"--seconds={given.seconds}"]
    if failed := [name for name in given.targets or TARGETS if subprocess.run([*command, name]).returncode]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
