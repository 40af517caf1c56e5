"""The program around `table.py`. It runs each case here and on the cluster, and writes what happened."""

import json
import os
import tempfile
from pathlib import Path

import actors
import runtime
from tests.oracle.table import CASES, configure


class Runner(actors.Actor):
    @actors.blocking
    def run(self, name: str, out: Path) -> object:
        return CASES[name](out)


def observe(call):
    with tempfile.TemporaryDirectory() as folder:
        try:
            value = call(Path(folder))
            outcome = f"returned {type(value)} {value!r}"
        except Exception as error:
            classes = [each for each in type(error).__mro__ if not issubclass(each, actors.RemoteError)]
            outcome = f"raised {next(each for each in classes if each is not actors.ActorError)} {error.args}"
        return [outcome, {each.name: repr(each.read_bytes()) for each in Path(folder).iterdir()}]


def main():
    configure()
    with runtime.sync.connect() as cluster:
        actor = cluster.spawn(Runner)
        with cluster.open_pool(Runner) as replica:
            ways = {
                "here": lambda name, out: CASES[name](out),
                "task": lambda name, out: cluster.run(CASES[name], out),
                "lambda": lambda name, out: cluster.run(lambda case=CASES[name]: case(out)),
                "actor": actor.run,
                "replica": replica.run,
            }
            report = {
                name: {way: observe(lambda out: call(name, out)) for way, call in ways.items()}  # noqa: B023
                for name in CASES
            }
    Path(os.environ["REPORT"]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()
