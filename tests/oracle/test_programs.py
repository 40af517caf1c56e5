"""What the table cannot show: changes between calls, deploys, and the errors where a worker must differ."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

import actors
import runtime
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
