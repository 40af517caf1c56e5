"""A user's shell: real commands in real processes, with a RUNTIME_HOME and a folder of their own."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import trio

import runtime
from runtime.base._home import Home

CHECKOUT = Path(__file__).parents[2]
EXAMPLES = CHECKOUT / "examples"
RUNTIME = Path(sys.executable).with_name("runtime")
FREE_PORTS = "--port", "0", "--http-port", "0"
PATIENCE_SECONDS = 90

APP = """
import os
import pathlib

import trio

import actors
import runtime

class Echo(actors.Actor):
    @runtime.endpoint
    @actors.idempotent
    async def echo(self, text: str) -> str:
        print("heard", text)
        return text

class Hidden(actors.Actor):
    async def pid(self) -> int:
        return os.getpid()

class Broken(actors.Actor):
    def __init__(self):
        raise ValueError("no \\x1b[31mweights\\nand a second line")

class Needy(actors.Actor):
    def __init__(self, size: int): ...

class NeverReady(actors.Actor):
    def __init__(self):
        pathlib.Path("starting").write_text(str(os.getpid()))
        __import__("time").sleep(600)

class Slow(actors.Actor):
    @runtime.endpoint
    async def work(self) -> str:
        pathlib.Path("working").touch()
        while not pathlib.Path("finish").exists():
            await trio.sleep(0.02)
        return "finished"

class Plain: ...
"""


def wait_until(condition):
    """Poll a fact about other processes, and return its first true value."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def post(url, body):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, json.dumps(body).encode(), timeout=PATIENCE_SECONDS) as response:
        return json.load(response)


def output_of(*arguments):
    """What Python prints when it is run with these arguments."""
    done = subprocess.run(
        [sys.executable, *arguments], cwd=CHECKOUT, capture_output=True, text=True, timeout=PATIENCE_SECONDS
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_ready(url):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        without_proxy.open(f"{url}/-/ready", timeout=PATIENCE_SECONDS).close()
    except urllib.error.HTTPError as error:
        error.close()
        return False
    return True


class Job:
    """A command in its own process group, as a terminal would run it."""

    def __init__(self, process, output_file, errors_file):
        self.process = process
        self._output_file = output_file
        self._errors_file = errors_file

    @property
    def output(self):
        return self._output_file.read_text()

    @property
    def errors(self):
        return self._errors_file.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output + self.errors

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def wait(self):
        return self.process.wait(PATIENCE_SECONDS)

    def succeeds(self):
        assert self.wait() == 0, self.output + self.errors
        assert "Traceback" not in self.errors
        return self.output

    def fails(self):
        """The one line that it printed on stderr."""
        assert self.wait() > 0, self.output + self.errors
        assert len(self.errors.splitlines()) == 1, self.errors
        assert "Traceback" not in self.output + self.errors
        return self.errors


class Shell:
    def __init__(self, path):
        self.home, self.folder, self.temporary = path / "home", path / "project", path / "tmp"
        self.folder.mkdir(parents=True)
        self.temporary.mkdir()
        (self.folder / "app.py").write_text(APP)
        self._path = path
        self._jobs = []

    def launch(self, *command, stdout=None, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RUNTIME_")}
        output, errors = (self._path / f"{len(self._jobs)}.{kind}" for kind in ("out", "err"))
        with output.open("wb") as output_file, errors.open("wb") as errors_file:
            process = subprocess.Popen(
                command,
                cwd=self.folder,
                env={**inherited, "RUNTIME_HOME": str(self.home), "TMPDIR": str(self.temporary), **variables},
                stdin=subprocess.DEVNULL,
                stdout=output_file if stdout is None else stdout,
                stderr=errors_file,
                start_new_session=True,
            )
        self._jobs.append(Job(process, output, errors))
        return self._jobs[-1]

    def runtime(self, *arguments, **options):
        return self.launch(RUNTIME, *arguments, **options)

    def python(self, *arguments, **options):
        return self.launch(sys.executable, *arguments, **options)

    def start(self, *arguments):
        return self.runtime("start", *FREE_PORTS, *arguments).succeeds()

    def status(self):
        """What `runtime status --json` would print, without the cost of starting an interpreter."""
        home = Home(self.home)

        async def ask():
            async with runtime.connect(home.head_url(), token=home.read_token()) as cluster:
                return dataclasses.asdict(await cluster.status())

        return trio.run(ask)

    def close(self):
        """End what a test left running."""
        for job in self._jobs:
            job.process.kill()
            job.process.wait()
        if any(self.home.glob("daemons/*.json")):
            self.runtime("stop", "--timeout", "5").succeeds()


@contextlib.contextmanager
def open_shell(path):
    # If the tests were started in the background, commands would inherit an ignored SIGINT.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.closing(Shell(path)) as shell:
            yield shell
    finally:
        signal.signal(signal.SIGINT, before)


def replica_pids(status, name):
    replicas = [
        each for found in status["deployments"] if found["name"] == name for each in found["replicas"]
    ]
    return {each["pid"] for each in replicas if each["state"] == "running"}


def live_nodes(status):
    return [each for each in status["nodes"] if each["state"] == "alive"]
