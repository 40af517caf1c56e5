"""Prints the public surface of the installed trio-actors, one `subject: description` on each line.

It finds everything as a user would, through public modules and the `runtime` command. So it runs
unchanged against every release, and does not care which private module defines a name.
"""

import dataclasses
import importlib
import importlib.metadata
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import typing
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from inspect import Parameter
from pathlib import Path
from unittest import mock

import click

import actors
import runtime

MODULES = "actors actors.sync actors.testing runtime runtime.sync runtime.autoscaler.providers"
# The reference shows these without parentheses: users receive or catch them, and do not construct them.
NOT_CONSTRUCTED = {"Cluster", "ClusterSupervisor", "Host", "MemoryNetwork", "Request", "Supervisor"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__aenter__", "__aexit__"}
# The keys of these JSON objects are data, such as the names of resources.
JSON_MAPPINGS = {"resources", "used", "labels", "waiting"}
FREE_PORTS = "--port 0 --http-port 0 --dashboard-port 0"
PATIENCE_SECONDS = 90

CONFIG = """
settings = { json_logs = true, max_body_size = 1000 }
provider = { type = "probe:Pretend" }
node_types.slow = { resources = { slow = 1 }, min = 1, max = 1 }
node_types.broken = { resources = { broken = 1 }, min = 1, max = 1 }
"""


# Python names


def python_names():
    modules = {name: importlib.import_module(name) for name in MODULES.split()}
    exported = {
        f"{name}.{each}": getattr(module, each)
        for name, module in modules.items()
        for each in sorted(module.__all__)
        if not inspect.ismodule(getattr(module, each))
    }
    classes = {value: name for name, value in exported.items() if inspect.isclass(value)}
    for name, value in exported.items():
        if inspect.isclass(value):
            yield from describe_class(name, value, classes)
        elif inspect.isfunction(value):
            yield from describe_function(name, value)
        elif members := typing.get_args(value):
            yield from ((f"{name} includes {classes.get(each, repr(each))}", "yes") for each in members)
        else:
            yield name, repr(value)
    for option, default in dataclasses.asdict(actors.Actor.__actor_options__).items():
        yield f"actors.Actor option {option}", repr(default)
    for plugin in importlib.metadata.entry_points(group="pytest11", name="actors"):
        for name, value in vars(plugin.load()).items():
            if getattr(value, "__module__", None) == plugin.module and not name.startswith("_"):
                yield f"pytest fixture {name}", "yes"
    for extra in importlib.metadata.metadata("trio-actors").get_all("Provides-Extra"):
        yield f"extra {extra}", "yes"


def describe_class(name, cls, classes):
    yield name, "class"
    for base in cls.__mro__[1:]:
        if base in classes or (base.__module__ == "builtins" and base not in (object, BaseException)):
            yield f"{name} inherits {classes.get(base, base.__name__)}", "yes"
    if inspect.isfunction(cls.__init__) and cls.__name__ not in NOT_CONSTRUCTED:
        yield f"{name}()", describe_parameters(cls)
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] in ("actors", "runtime")]
    attributes = {each for base in own for each in inspect.get_annotations(base)}
    if issubclass(cls, Exception) and inspect.isfunction(cls.__init__):
        attributes |= vars(cls(*[400] * count_required(cls))).keys()  # 400 is also a valid HTTP status.
    members = {each for base in own for each in vars(base)}
    for member in sorted(attributes | members):
        if member.startswith("_") and member not in PROTOCOL_METHODS:
            continue
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield from describe_function(f"{name}.{member}", value)
        else:
            yield f"{name}.{member}", "attribute"
    for member in sorted(getattr(cls, "__abstractmethods__", ())):
        yield f"{name} requires subclasses to define {member}", "yes"


def count_required(function):
    return sum(each.default is each.empty for each in inspect.signature(function).parameters.values())


def describe_function(name, function):
    # A synchronous function wraps the async one of the same name, so unwrapping it would mislead.
    is_synchronous = ".sync." in name and not inspect.iscoroutinefunction(function)
    yield name, "function" if is_synchronous else usage_of(function)
    yield f"{name}()", describe_parameters(function)


def usage_of(function):
    inner = inspect.unwrap(function)
    returned = typing.get_origin(inspect.signature(function).return_annotation)
    if inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(inner):
        return "await"
    if inspect.isasyncgenfunction(inner) or returned is AbstractAsyncContextManager:
        return "async with"
    if inspect.isgeneratorfunction(inner) or returned is AbstractContextManager:
        return "with"
    return "function"


def describe_parameters(function):
    """As in a `def`. Each key of `**options` is listed with `...`, as its default is not in the signature."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {each.name: each.default_factory for each in fields if callable(each.default_factory)}
    parameters = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack and each.kind is each.VAR_KEYWORD:
            [options] = typing.get_args(each.annotation)
            parameters += [Parameter(key, each.KEYWORD_ONLY, default=...) for key in options.__annotations__]
        else:
            default = factories[each.name]() if each.name in factories else each.default
            parameters.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


# Commands and their flags


def commands():
    [script] = importlib.metadata.entry_points(group="console_scripts", name="runtime")
    interrupt_handler = signal.getsignal(signal.SIGINT)
    with mock.patch.object(click.Group, "main", autospec=True) as main, suppress(SystemExit):
        script.load()()
    signal.signal(signal.SIGINT, interrupt_handler)
    return describe_command("runtime", main.call_args.args[0], None)


def describe_command(name, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    yield name, "command"
    for position, each in enumerate(arguments, start=1):
        yield f"{name} argument {position}", "one" if each.nargs == 1 else "many"
        if each.required:
            yield f"{name} requires argument {position}", "yes"
        for choice in getattr(each.type, "choices", ()):
            yield f"{name} argument {position} may be {choice}", "yes"
    for each in command.get_params(context):
        for flag in () if each in arguments else each.opts:
            yield (
                f"{name} {flag}",
                "switch" if each.is_flag else "repeated value" if each.multiple else "value",
            )
            if each.required:
                yield f"{name} requires {flag}", "yes"
            if each.envvar:
                yield f"{name} {flag} variable", each.envvar
            if default := re.search(r"\[default: (\d[\d.]*)", each.get_help_record(context)[1]):
                yield f"{name} {flag} default", default[1].removesuffix(".0")
    for each in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from describe_command(f"{name} {each}", command.get_command(context, each), context)


# What a running cluster prints and answers


class Terminal:
    def __init__(self, folder):
        self.folder = folder
        self.variables = {
            **{name: value for name, value in os.environ.items() if not is_set_by_runtime(name)},
            "RUNTIME_HOME": str(folder / "home"),
            "PYTHONPATH": str(folder),
        }

    def launch(self, line, **variables):
        return subprocess.Popen(
            [Path(sys.executable).with_name("runtime"), *line.split()],
            cwd=self.folder,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def output(self, line, **variables):
        process = self.launch(line, **variables)
        output, errors = process.communicate(timeout=PATIENCE_SECONDS)
        assert process.returncode == 0, f"runtime {line}: {errors}"
        return output

    def json(self, line, until=bool):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not until(value := json.loads(self.output(f"{line} --json"))):
            assert time.monotonic() < deadline, f"runtime {line} still prints {value}"
        return value


def is_set_by_runtime(variable):
    return re.fullmatch(r"RUNTIME_\w+|\w+_THREADS|CUDA_VISIBLE_DEVICES", variable)


def running_cluster(folder):
    shutil.copy(Path(__file__).with_name("probe.py"), folder)
    (folder / "cluster.toml").write_text(CONFIG)
    sys.path.insert(0, str(folder))
    terminal = Terminal(folder)
    try:
        terminal.output(f'start {FREE_PORTS} --config cluster.toml --cpus 2 --resources {{"GPU":1}}')
        terminal.output("deploy probe.py:Probe --bearer-token-env KEY", KEY="key")
        status, token = terminal.json("status"), terminal.output("token").strip()
        yield from http_answers(status["http_url"])
        with runtime.sync.connect(status["head"]["address"], token=token) as cluster:
            busy = cluster.spawn(importlib.import_module("probe").Busy, name="busy")
            for _ in range(2):
                actors.sync.tell(busy.work)
            with cluster.reserve([{}]):
                yield from json_outputs(terminal)
            actors.sync.kill(busy)
        yield from exit_codes(terminal, status["head"]["address"], token)
    finally:
        terminal.output("stop --timeout 5")


def http_answers(url):
    def ask(path, body=b"", token="key"):
        request = urllib.request.Request(url + path, body, {"Authorization": f"Bearer {token}"})
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = without_proxy.open(request, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.headers, response.read()

    for case, (status, headers, body) in {
        "call": ask("/probe/add", b'{"count": 1}'),
        "health": ask("/-/healthz", None),
        "readiness": ask("/-/ready", None),
        "openapi.json": ask("/probe/openapi.json", None),
        "wrong token": ask("/probe/add", token="wrong"),
        "unknown path": ask("/nothing"),
        "wrong method": ask("/probe/add", None),
        "large body": ask("/probe/add", b" " * 1001),
        "malformed body": ask("/probe/add", b"{"),
        "wrong type": ask("/probe/add", b'{"count": "one"}'),
        "handler raises": ask("/probe/fail"),
    }.items():
        yield f"http {case}", str(status)
        if "X-Request-Id" in headers:
            yield f"http {case} has X-Request-Id", "yes"
        if status >= 400:
            yield from json_fields(f"http {case}", json.loads(body))
    for name in sorted(filter(is_set_by_runtime, json.loads(ask("/probe/variables")[2]))):
        if not name.startswith("RUNTIME_"):
            yield f"variable in a worker {name}", "yes"


def json_outputs(terminal):
    variables = terminal.output("job submit env")
    for name in sorted(re.findall(r"^RUNTIME_(?:JOB_\w+|ADDRESS|TOKEN)", variables, re.MULTILINE)):
        yield f"variable in a job {name}", "yes"
    # This job waits for a node that never comes, which gives `status` a demand to show.
    terminal.output('job submit --no-wait --resources {"slow":1} true')
    with ThreadPoolExecutor(max_workers=8) as pool:
        outputs = {
            "status": pool.submit(terminal.json, "status", lambda found: all(found.values())),
            "tree": pool.submit(terminal.json, "tree"),
            "events": pool.submit(terminal.json, "events"),
            "inspect": pool.submit(terminal.json, "inspect busy", is_fully_busy),
            "job list": pool.submit(terminal.json, "job list"),
            "job status": pool.submit(terminal.json, "job status " + re.search("_JOB_ID=(.*)", variables)[1]),
            "log line": pool.submit(read_log_line, terminal),
        }
    for name, output in outputs.items():
        yield from json_fields(name, output.result())


def is_fully_busy(inspections):
    [found] = inspections
    return found["children"] and found["waiting"] and any(each["subtasks"] for each in found["calls"])


def read_log_line(terminal):
    return json.loads(re.search(r"\{.*adding.*\}", terminal.output("logs Probe"))[0])


def json_fields(source, document):
    """The path and the type of each field. Children have the fields of their parents, and are merged."""
    types = {}

    def visit(path, value):
        types.setdefault(path, set()).add(JSON_TYPES[type(value)])
        if isinstance(value, list):
            for each in value:
                visit(path.removesuffix(".children") if path.endswith(".children") else f"{path}[]", each)
        elif isinstance(value, dict) and path.rpartition(".")[2] not in JSON_MAPPINGS:
            for key, each in value.items():
                visit(f"{path}.{key}", each)

    visit("$", document)
    return [
        (f"json {source} {path}", " or ".join(sorted(each - {"null"})) or "null")
        for path, each in types.items()
    ]


JSON_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}


def exit_codes(terminal, address, token):
    launch, folder = terminal.launch, terminal.folder
    (folder / "exit_42.sh").write_text("exit 42")
    (folder / "state").mkdir()
    (folder / "state/trio-actors").symlink_to(folder / "home")
    empty = {"RUNTIME_HOME": str(folder / "empty")}
    no_tls = dict.fromkeys(("RUNTIME_TLS_CA", "RUNTIME_TLS_CERT", "RUNTIME_TLS_KEY"), "missing.pem")
    processes = {
        "RUNTIME_ADDRESS and RUNTIME_TOKEN name a cluster": launch(
            "status", **empty, RUNTIME_ADDRESS=address, RUNTIME_TOKEN=token
        ),
        "XDG_STATE_HOME holds the home": launch(
            "token", RUNTIME_HOME="", XDG_STATE_HOME=str(folder / "state")
        ),
        "there is nothing to stop": launch("stop", **empty),
        "the cluster is already running": launch(f"start {FREE_PORTS}"),
        "an option is unknown": launch("status --nonsense"),
        "a file is missing": launch("deploy missing.py:Probe"),
        "the RUNTIME_TLS_ variables name missing files": launch(
            "status", **no_tls, RUNTIME_ADDRESS=address.replace("ws:", "wss:")
        ),
        "no cluster is running": launch("status", **empty),
        "the token is wrong": launch("status", RUNTIME_TOKEN="wrong"),
        "there is no such deployment": launch("undeploy nothing"),
        "the work fails to start": launch("deploy probe.py:Broken"),
        "no node could hold the work": launch('job submit --resources {"unheard-of":1} true'),
        "a job exits with 42": launch("job submit sh exit_42.sh"),
        "a job's program is missing": launch("job submit ./missing"),
        "a waiting job submit gets SIGTERM": (waiting := launch("job submit tail -f exit_42.sh exit_42.sh")),
    }
    waiting.stdout.readline()
    waiting.terminate()
    for case, process in processes.items():
        process.communicate(timeout=PATIENCE_SECONDS)
        yield f"exit code when {case}", str(process.returncode)


def main():
    with tempfile.TemporaryDirectory() as folder:
        for subject, description in *python_names(), *commands(), *running_cluster(Path(folder)):
            print(f"{subject}: {description}")


if __name__ == "__main__":
    main()
