"""Application files, and reloading."""

import datetime
import inspect
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest

import runtime
from runtime.cli._app_file import load_app
from runtime.client._deploy_options import ReplicaOptions
from runtime.model.serving._exposure import hash_token
from tests.e2e.shell import CHECKOUT, EXAMPLES, post, wait_until
from tests.manual import commands_in, examples, matches

SAMPLE = Path(__file__).with_name("app_1.toml").read_text()
MODELS = """
import dataclasses, datetime, actors, runtime

@dataclasses.dataclass
class Limits:
    most: int

class Words(actors.Actor):
    def __init__(self, model: str, size: float, limits: Limits, since: datetime.date): ...

    @runtime.endpoint
    async def count(self) -> int: ...

class Front(actors.Actor):
    def __init__(self, words: Words | None = None): ...

    async def reconfigure(self, config: Limits) -> None: ...

    @runtime.endpoint
    async def ask(self) -> int: ...
"""
GREETER = """
import actors, runtime, wording

class Greeter(actors.Actor):
    @runtime.endpoint
    async def greet(self) -> str:
        return wording.TEXT
"""


@pytest.fixture
def app(tmp_path, monkeypatch):
    monkeypatch.setenv("APP_SECRET", "hunter2")
    (tmp_path / "models.py").write_text(MODELS)
    return tmp_path / "app.toml"


def deployments(command):
    return {each["name"]: each for each in json.loads(command("status", "--json")[1])["deployments"]}


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_version_1_is_read_whole(app, encoding, newline):
    app.write_text(SAMPLE, encoding, newline=newline)
    words, front = load_app(app)
    assert (words.name, words.exposure, words.version, words.max_unavailable) == ("words", None, "v1", 1)
    model, size, limits, since = words.args
    assert (model, repr(size), repr(limits)) == ("small", "2.0", "Limits(most=5)")
    assert since == datetime.date(2024, 1, 31)
    variables = {"MODE": "fast", "APP_SECRET": "hunter2"}
    assert words.options == {
        "replicas": runtime.Autoscale(1, 3, 2.5, 10),
        "concurrency": 4,
        "max_ongoing": 16,
        "max_queued": 32,
        "start_timeout": 120,
        "drain_timeout": 2.5,
        "resources": {"CPU": 0.5},
        "labels": {"zone": "a"},
        "placement": "pack",
        "wait_for_node": True,
        "env": runtime.Env(pip=["emoji"], env_vars=variables, working_dir=".", py_modules=["models.py"]),
    }
    assert [(each.cls, each.name) for each in front.peers] == [(words.cls, "words")]
    assert (front.exposure.route, front.exposure.request_timeout) == ("/api", 5)
    assert front.exposure.token_hash == hash_token(b"hunter2")
    assert (front.canary, repr(front.options["user_config"])) == (0.25, "Limits(most=7)")


def test_every_option_of_deploy_has_a_key_that_the_manual_names():
    parameters = inspect.signature(runtime.Cluster.deploy).parameters.values()
    options = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY} - {"name", "bearer_token"}
    keys = {key for table in tomllib.loads(SAMPLE)["deployments"].values() for key in table}
    assert options | ReplicaOptions.__annotations__.keys() <= keys
    assert keys <= set(re.findall(r"`(\w+)`", (CHECKOUT / "docs/guides/applications.md").read_text()))


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("version = 1\n", "version = 2\n", "upgrade trio-actors"),
        (SAMPLE, "", "declares nothing"),
        ("[deployments.front]", "[deployment.front]", "did you mean deployments?"),
        (SAMPLE, '[[deployments]]\ntarget = "a.py:A"', "single brackets"),
        (SAMPLE, '[deployments]\ntarget = "a.py:A"', "target is in no deployment"),
        (
            "replicas = 2",
            "replica = 2",
            "[deployments.front] there is no key 'replica'; did you mean replicas?",
        ),
        ("replicas = 2", 'replicas = "2"', "with no quotes"),
        ("replicas = 2", "replicas = 0", "at least 1"),
        ("max_queued = 32", "max_queued = true", "max_queued is not of the right kind; write a whole"),
        ("min = 1", 'min = "hunter2"', "replicas: min is not of the right kind"),
        ("min = 1", "min = 4", "replicas: max must be a whole number, at least 4"),
        ("max = 3, ", "", "replicas: max is missing"),
        ("grpc = false", 'grpc = "false"', "true or false"),
        ('target = "models:Front"', "", "target is missing"),
        ("models:Front", "models:Frnt", "Did you mean Front?"),
        ("models:Front", "models:Limits", "not a subclass"),
        ('["small", 2]', '["small"]', "missing a required argument: 'size'"),
        ("most = 5", 'most = "5"', "limits.most: expected int"),
        ('words = "words"', 'words = "front"', "declared above it"),
        ("route = false", 'route = "/api/"', "has the route /api, as 'words' does"),
        ("canary = 0.25", "canary = 25", "canary is a part of the traffic, above 0 and below 1"),
        ("canary = 0.25", 'canary = "25%"', "write the new version's part of the traffic, like 0.1"),
        ("most = 7", 'most = "7"', "user_config.most: expected int"),
        ("route = false", "route = false\nuser_config = 1", "Words has none that takes one argument"),
        ("CPU = 0.5", "CPU = -1", "amount of CPU"),
        ('"fast" }', "hunter2 }", "not valid TOML"),
        ('{ MODE = "fast" }', '"MODE=hunter2"', "env: env_vars is not of the right kind"),
        ('"fast"', "3", "MODE in env_vars must be in quotes"),
        ('["APP_SECRET"]', '["APP_UNSET"]', "APP_UNSET, which is not set"),
        ('_env = "APP_SECRET"', '_env = "hunter2"', "unset or empty"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_one_line_with_its_place_and_no_secret(app, command, old, new, expected):
    assert old in SAMPLE
    app.write_text(SAMPLE.replace(old, new))
    code, _, errors = command("deploy", app)
    assert (code, errors.count("\n")) == (3, 1)
    assert errors.startswith(f"Error: {app}: ")
    assert expected in errors
    assert "hunter2" not in errors


def test_an_option_beside_a_file_is_not_ignored(app, command):
    code, _, errors = command("deploy", app, "--replicas", "1")
    assert code == 2
    assert "--replicas cannot go with an application file" in errors


def test_the_manuals_file_is_applied_whole_or_not_at_all(shared_home, command, tmp_path):
    [sample], [session] = (examples("guides/applications.md", each) for each in ("toml", "console"))
    (_, deployed), (curl, answer), (_, undeployed) = commands_in(session)
    shutil.copy(EXAMPLES / "pipeline.py", tmp_path)
    app = tmp_path / "app.toml"
    for fault, code in ("resources = { CPU = 99 }", 8), ("env.working_dir = 'nowhere'", 7):
        app.write_text(f"{sample}\n[deployments.last]\ntarget = 'pipeline.py:Splitter'\n{fault}")
        assert command("deploy", app)[:2] == (code, "")
        assert deployments(command) == {}

    app.write_text(sample)
    try:
        output = command("deploy", app)[1]
        assert matches(deployed, output)
        url = re.search(r"POST (\S+/keywords/top)", output)[1]
        assert post(url, json.loads(curl.split("'")[1])) == json.loads(answer) == {"b": 2}
        before = [each["replicas"][0]["pid"] for each in deployments(command).values()]
        assert command("deploy", app)[0] == 0
        assert [each["replicas"][0]["pid"] for each in deployments(command).values()] == before
    finally:
        assert command("undeploy", app)[1] == undeployed


def test_projects_may_use_the_same_module_names(shared_home, command, tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "greeter.py").write_text(GREETER)
        (tmp_path / name / "wording.py").write_text(f"TEXT = {name!r}")
    app = tmp_path / "app.toml"
    app.write_text("".join(f"[deployments.{name}]\ntarget = '{name}/greeter.py:Greeter'\n" for name in "ab"))
    try:
        urls = re.findall(r"POST (\S+)", command("deploy", app)[1])
        assert [post(url, {}) for url in urls] == ["a", "b"]
    finally:
        command("undeploy", app)


def test_reload_follows_edits_and_serves_on_through_broken_ones(shared_home, shell, command):
    def save(name, text):
        (shell.folder / "draft").write_text(text)
        (shell.folder / "draft").replace(shell.folder / name)

    save("greeter.py", GREETER)
    save("wording.py", "TEXT = 'one'")
    serving = shell.runtime("serve", "greeter.py:Greeter", "--reload", RUNTIME_HOME=str(shared_home))
    try:
        serving.wait_for("Watching")
        url = re.search(r"POST (\S+)", serving.output)[1]

        save("greeter.py", GREETER + "    def __init__(self): 1 / 0\n")
        wait_until(lambda: "ZeroDivisionError" in serving.errors)
        assert post(url, {}) == "one"

        save("wording.py", "from unwritten import TEXT")
        wait_until(lambda: "No module named 'unwritten'" in serving.errors)
        save("greeter.py", GREETER)
        wait_until(lambda: serving.errors.count("No module named") == 2)
        assert post(url, {}) == "one"

        save("unwritten.py", "TEXT = 'two'")
        wait_until(lambda: post(url, {}) == "two")
        wait_until(lambda: serving.output.count("Serving Greeter") == 2)
    finally:
        serving.ctrl_c()
        code = serving.wait()
    assert (code, deployments(command)) == (0, {})
