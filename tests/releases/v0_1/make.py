"""Makes this folder's fixtures. They are made once, by the release itself, and never again by later code.

Install a checkout of commit 54d7cab with its `grpc` and `testing` extras and NumPy, once for each version
of Python. Then run this from the root of today's repository, with each of those interpreters:

    PYTHON -P tests/releases/v0_1/make.py
"""

import dataclasses
import json
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
import tomllib
import typing
import zipfile
from contextlib import closing
from pathlib import Path

from runtime._settings import SETTING_NAMES
from runtime.code._bundle import digest_of

import runtime
from runtime.cli._app_file import _AUTOSCALE_KEYS, _DEPLOYMENT_KEYS, _ENV_KEYS
from runtime.head import _store

HERE = Path(__file__).parent.absolute()
CHECKOUT = Path(runtime.__file__).parents[1]
STORES = runpy.run_path(str(HERE.parent / "stores.py"))

KEPT_FILES = "head.sqlite", "token.json", "head.json", "listening.json", "nodes.json", "logs/events.log"
# Low limits, so that one actor stalls and another runs out of memory.
CONFIG = 'settings = { stall_timeout = 5, worker_memory_limit = "550 MiB" }'


def main():
    commit = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "HEAD"], text=True)
    assert commit.startswith("54d7cab"), f"{CHECKOUT} is not the release"
    check_every_key_is_used()
    write_wheel(HERE / "project/pinned_wheel-1.0-py3-none-any.whl")
    target = HERE / ".homes" / "{}.{}".format(*sys.version_info)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(HERE / "project", folder / "project")
        fill_home(folder)
        hide_paths(folder / "home", [folder, CHECKOUT, sys.prefix, sys.base_prefix])
        shutil.rmtree(target, ignore_errors=True)
        (target / "logs").mkdir(parents=True)
        for file in KEPT_FILES:
            shutil.copyfile(folder / "home" / file, target / file)
    check_every_class_is_stored(target / "head.sqlite")
    surface = subprocess.check_output([sys.executable, "-P", HERE.parent / "surface.py"])
    (HERE / "surface.txt").write_bytes(surface)


def check_every_key_is_used():
    cluster, app = (
        tomllib.loads((HERE / "project" / each).read_text()) for each in ("cluster.toml", "app.toml")
    )
    prices, front = app["deployments"].values()
    assert cluster["settings"].keys() == set(SETTING_NAMES)
    assert prices.keys() | front.keys() == _DEPLOYMENT_KEYS.keys()
    assert prices["replicas"].keys() == _AUTOSCALE_KEYS.keys()
    assert prices["env"].keys() == _ENV_KEYS.keys()


def write_wheel(path):
    info = "pinned_wheel-1.0.dist-info"
    files = {
        "pinned_wheel.py": 'SOURCE = "from a wheel"\n',
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: pinned_wheel\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: make\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(zipfile.ZipInfo(name), text)


def fill_home(folder):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RUNTIME_")}
    variables |= {"RUNTIME_HOME": str(folder / "home"), "RUNTIME_TOKEN": "the-token-of-a-test-fixture"}

    def python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], cwd=folder / "project", env=variables)

    def command(line):
        return python("-m", "runtime", *line.split()).decode().strip()

    (folder / "limits.toml").write_text(CONFIG)
    try:
        command(
            "start --port 0 --http-port 0 --dashboard-port 0 --config ../limits.toml "
            '--cpus 4 --resources {"licence":1} --labels {"zone":"a"}'
        )
        python("fill.py")
        python("-c", (HERE / "project/notebook.py").read_text())
        command("job submit echo finished before the upgrade")
        # The first job holds the licence, so the second never starts.
        options = '--no-wait --working-dir site --resources {"licence":1}'
        running = command(f"job submit {options} --env MODE=retried --retries 1 python job.py")
        while "waiting" not in command(f"job logs {running}"):
            assert json.loads(command(f"job status {running} --json"))["state"] in ("pending", "running")
            time.sleep(0.1)
        command(f"job submit {options} --env MODE=pending python job.py")
    finally:
        command("stop")


def hide_paths(home, paths):
    """Pickles and tracebacks name files on this machine. Each path becomes underscores of the same length."""
    store, events = home / "head.sqlite", home / "logs/events.log"
    for path in sorted(map(str, paths), key=len, reverse=True):
        hidden = "/".ljust(len(path), "_")
        STORES["replace_in_store"](store, path, hidden)
        events.write_text(events.read_text().replace(path, hidden))
    # A bundle of code is named by the digest of its files, so one that has changed needs a new name.
    with closing(sqlite3.connect(store)) as database:
        bundles = database.execute("SELECT digest, files FROM code").fetchall()
    for digest, files in bundles:
        STORES["replace_in_store"](store, digest, digest_of(_store._FILES.decode(files)))
    with closing(sqlite3.connect(store)) as database:
        database.execute("VACUUM")


def check_every_class_is_stored(store):
    pending = [_store.ActorSpec, _store.DeploymentSpec, _store.JobRecord, _store.EndedActor]
    classes = set()
    while pending:
        if not dataclasses.is_dataclass(each := pending.pop()):
            pending += typing.get_args(each)
        elif each not in classes:
            classes.add(each)
            pending += typing.get_type_hints(each).values()
    assert len(classes) == 24
    # These columns hold no constructor arguments, which would have the seven causes in them anyway.
    with closing(sqlite3.connect(f"file:{store}?immutable=1", uri=True)) as database:
        query = (
            "SELECT record FROM ended_actors UNION SELECT record FROM jobs UNION SELECT spec FROM deployments"
        )
        stored = b"".join(each for (each,) in database.execute(query))
    missing = [each for each in classes if f"{each.__module__}:{each.__qualname__}".encode() not in stored]
    assert not missing, missing


if __name__ == "__main__":
    main()
