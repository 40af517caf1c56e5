"""What the table cannot show: changes between calls, deploys, and the errors where a worker must differ."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

import actors
import runtime
from tests.libraries import needs_torch
from tests.runtime.cast import Counter

CHANGING = """
import logging, os, sys, threading, warnings
import actors, runtime

LIMIT = 0
DEFAULTS = {"size": 1}
CONFIG = DEFAULTS

class Tally(actors.Actor):
    async def add(self, by: int) -> int:
        return by + 1

def look():
    return LIMIT, late, os.getenv("MODE"), logging.getLogger("app").level, os.getcwd(), sys.argv[1:]

def limit():
    return LIMIT

def configs():
    return DEFAULTS, CONFIG

def set_up_logging():
    logging.basicConfig(filename="task.log", format="%(message)s")
    logging.warning("written")
    return open("task.log").read()

def locked():
    return lock.locked()

if __name__ == "__main__":
    def guarded():
        return LIMIT

    with runtime.sync.connect() as cluster:
        for LIMIT in 0, 1, 2, 0:
            late = [LIMIT]
            os.environ["MODE"] = str(LIMIT)
            logging.getLogger("app").setLevel(LIMIT)
            assert cluster.run(look) == look()
            assert cluster.run(guarded) == cluster.run(lambda: look()[0]) == LIMIT
        LIMIT = 3
        assert cluster.run(look) == look()
        LIMIT = 0
        assert cluster.run(limit) == 0
        CONFIG = {"size": 2}
        assert cluster.run(configs) == configs()
        os.chdir("inner")
        sys.argv.append("more")
        assert cluster.run(look) == look()
        assert cluster.run(set_up_logging) == "written\\n"
        tally = cluster.spawn(Tally)
        assert cluster.run(lambda: tally.add(1)) == 2
        lock = threading.Lock()
        try:
            cluster.run(locked)
        except NameError as error:
            print(*error.__notes__)
"""


@pytest.mark.parametrize("is_script", [True, False])
def test_each_task_sees_the_program_as_it_is_then(program, is_script):
    program.write({"app.py": CHANGING, "inner/empty": ""})
    if is_script:
        done = program.run("app.py")
        assert "sets the global lock" in done.stderr and "pass it as an argument" in done.stdout
    else:
        assert "`lock` cannot be sent" in program.run("-c", CHANGING, succeeds=False).stderr


INSIDE_MAIN = """
import os, runtime

RATE, CONFIG, NAME = 0.1, {"size": 0}, "BY_CONSTANT"
FLAGS = {"debug": [1]}

class Options:
    level = 0

def setting(name):
    return os.getenv(name)

def look():
    return RATE, CONFIG, Options.level, setting("BY_ARGUMENT"), setting(NAME), repr(FLAGS)

def main():
    global RATE
    RATE = CONFIG["size"] = Options.level = 5
    FLAGS["debug"][0] = True
    os.environ.update(BY_ARGUMENT="a", BY_CONSTANT="c")
    with runtime.sync.connect() as cluster:
        assert cluster.run(lambda: look()) == look()

if __name__ == "__main__":
    main()
"""


def test_a_closure_sees_what_the_function_around_it_set(program):
    program.write({"main.py": INSIDE_MAIN})
    program.run("main.py")


THROUGH_OTHER_NAMES = """
import dataclasses, os, random, runtime, helpers

@dataclasses.dataclass
class Options:
    size: int = 0
    def resize(self, size):
        self._store(size)
    def _store(self, size):
        self.size = size

BY_ALIAS, BY_PARAMETER, BY_KEYWORD, BY_METHOD, BY_MODULE = (Options() for _ in range(5))
IN_A_LOOP, SHUFFLED = [Options()], list(range(20))

def pass_on(size, options):
    helpers.resize(options, size)

def look():
    changed = BY_ALIAS, BY_PARAMETER, BY_KEYWORD, BY_METHOD, BY_MODULE, IN_A_LOOP, SHUFFLED
    return repr(changed), os.getenv("PATH")

def main():
    alias = BY_ALIAS
    alias.size = 1
    pass_on(2, BY_PARAMETER)
    pass_on(3, options=BY_KEYWORD)
    BY_METHOD.resize(4)
    helpers.resize(BY_MODULE, 5)
    for each in IN_A_LOOP:
        each.size = 6
    random.shuffle(SHUFFLED)
    with runtime.sync.connect() as cluster:
        path = os.environ.pop("PATH")
        assert cluster.run(look) == look()
        os.environ["PATH"] = path
        assert cluster.run(look)[1]

if __name__ == "__main__":
    main()
"""


def test_a_change_through_another_name_or_a_removed_variable_reaches_a_task(program):
    helpers = "def resize(target, size):\n    target.size = size"
    program.write({"main.py": THROUGH_OTHER_NAMES, "helpers.py": helpers})
    program.run("main.py")


LIBRARY_SETTINGS = """
import numpy, pandas, {library}
import actors, runtime

def set_on_import(on):
    {set}

set_on_import(True)

def look():
    return {read}, numpy.geterr(), str(numpy.array([1 / 3])), pandas.get_option("display.max_rows")

async def look_on_the_loop():
    return look()

class Looker(actors.Actor, concurrency=2):
    def __init__(self, on: bool | None = None):
        if on is not None:
            set_on_import(on)
    @actors.blocking
    def look(self) -> object:
        return look()

if __name__ == "__main__":
    with runtime.sync.connect() as cluster:
        assert cluster.run(look) == look()
        numpy.seterr(divide="raise")
        numpy.set_printoptions(precision=2)
        pandas.set_option("display.max_rows", 3)
        set_on_import(False)
        for _ in range(2):
            assert cluster.run(look) == cluster.run(look_on_the_loop) == look()
        assert cluster.submit(look).result() == look()
        assert cluster.spawn(Looker).look() == look()
        in_constructor = cluster.spawn(Looker, True)
        set_on_import(True)
        assert in_constructor.look() == look()
        pandas.reset_option("display.max_rows")
        assert cluster.run(look) == look()
"""


@pytest.mark.parametrize(
    ("library", "set", "read"),
    [
        ("sklearn", "sklearn.set_config(assume_finite=on)", "sklearn.get_config()"),
        pytest.param(
            "torch",
            "torch.set_grad_enabled(not on); torch.set_default_dtype(torch.float64 if on else torch.float32)",
            "str(torch.ones(1, requires_grad=True) * 2)",
            marks=needs_torch,
        ),
    ],
    ids=["sklearn", "torch"],
)
def test_the_settings_of_libraries_follow_the_work(program, library, set, read):
    program.write({"app.py": LIBRARY_SETTINGS.format(library=library, set=set, read=read)})
    program.run("app.py")


DRAWING = """
import random, runtime

SEEDED = random.Random(0)

def from_global():
    return SEEDED.getrandbits(8)

def from_module():
    return random.random()

def from_own(seed):
    return random.Random(seed).random()

if __name__ == "__main__":
    random.seed(0)
    with runtime.sync.connect() as cluster:
        for work in lambda: from_own(1), from_global, from_module, from_module:
            cluster.run(work)
"""


def test_a_seeded_generator_that_workers_would_each_copy_gets_a_warning(program):
    program.write({"app.py": DRAWING})
    first, second = program.run("app.py").stderr.splitlines()
    assert "the global generator SEEDED" in first and "random.seed" in second


WEB_APP = """
import fastapi, httpx
import actors, runtime

app = fastapi.FastAPI()
RATE = float("0.1")

def unused():
    app.state.ready = True

@app.get("/rate")
def rate() -> float:
    return RATE

class Web(actors.Actor):
    @runtime.asgi
    def web(self):
        return app

if __name__ == "__main__":
    RATE = 5.0
    with runtime.sync.connect() as cluster:
        cluster.deploy(Web, name="web-rate", route="/web-rate")
        print(httpx.get(f"{cluster.http_url}/web-rate/rate", trust_env=False).text)
        cluster.undeploy("web-rate")
"""


def test_the_routes_of_an_app_see_what_the_program_set(program):
    program.write({"app.py": WEB_APP})
    assert program.run("app.py").stdout.strip() == "5.0"


DEPLOYING = """
import argparse, os, sys
import actors, runtime

def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("--key")
    return parser.parse_args()

{top}

class Service(actors.Actor):
    async def pid(self) -> int:
        return os.getpid()

if __name__ == "__main__":
    parse()
    with runtime.sync.connect() as cluster:
        pids = []
        for key in "first-secret", "first-secret", "second-secret":
            sys.argv[1:] = ["--key", key]
            pids.append(cluster.deploy(Service, name="keyed").pid())
        shown = repr(cluster.status()) + open(f"/proc/{{pids[-1]}}/cmdline").read()
        cluster.undeploy("keyed")
    print(pids[0] == pids[1], pids[1] == pids[2], "secret" in shown)
"""


@pytest.mark.parametrize(("top", "expected"), [("", "True True False"), ("O = parse()", "True False False")])
def test_new_arguments_restart_replicas_only_if_they_read_them(program, shared_cluster, top, expected):
    program.write({"app.py": DEPLOYING.format(top=top)})
    assert program.run("app.py").stdout.strip() == expected
    logs = (shared_cluster.home.path / "logs").rglob("*.log")
    assert not [each for each in logs if b"-secret" in each.read_bytes()]


MISSING = """
import importlib, pathlib, traceback
import actors, runtime

class Model(actors.Actor):
    def __init__(self, name: str) -> None:
        pathlib.Path(__file__).with_name(name).read_bytes()

def imports():
    import only_on_the_client

def main():
    with runtime.sync.connect() as cluster:
        cluster.spawn(Model, "large.bin")
        for fail in lambda: cluster.deploy(Model, "large.bin"), lambda: cluster.run(imports):
            try:
                fail()
            except actors.ActorError:
                traceback.print_exc()
"""


def test_what_was_not_shipped_says_so(program):
    program.write({"shop/__init__.py": MISSING, "shop/large.bin": "x" * 2**21})
    shown = program.run("-c", "import shop; shop.main()").stderr
    assert "This file was not shipped" in shown and "py_modules" in shown
    assert "only_on_the_client was not shipped" in shown and "Env(pip=" in shown


@pytest.mark.parametrize("own", ["actors/__init__.py", "actors.py", "runtime/__init__.py", "runtime.py"])
def test_a_projects_own_package_of_our_name_is_named(program, own):
    program.write({own: "", "app.py": "import actors, runtime\nruntime.open_cluster"})
    last_line = program.run("app.py", succeeds=False).stderr.splitlines()[-1]
    assert f"{program.root / own.removesuffix('/__init__.py')} hides" in last_line


def test_a_command_names_the_projects_own_package_of_our_name(program):
    program.write({"actors/helpers.py": "", "app.py": "from actors.helpers import thing"})
    command = [Path(sys.executable).with_name("runtime"), "deploy", "app.py:App"]
    done = subprocess.run(command, cwd=program.root, env=program.environment, capture_output=True, text=True)
    assert f"{program.root / 'actors'} has the name of a package" in done.stderr


async def test_lookup_explains_the_names_that_the_tree_shows(cluster):
    await cluster.spawn(Counter, name="listed")
    with pytest.raises(actors.ActorNotFound, match="its name is 'listed'"):
        await cluster.lookup(Counter, "Counter(listed)")
    async with cluster.open_supervisor() as supervisor:
        await supervisor.spawn(Counter, name="child")
        with pytest.raises(actors.ActorNotFound, match="only their own supervisor knows"):
            await cluster.lookup(Counter, "child")


def test_the_level_of_workers_logs_is_a_setting():
    with pytest.raises(runtime.ConfigError, match="worker_log_level"):
        runtime.Settings(worker_log_level="loud")
    with runtime.sync.open_cluster(settings=runtime.Settings(worker_log_level="error")) as cluster:
        assert cluster.run(lambda: logging.getLogger("app").getEffectiveLevel()) == logging.ERROR
