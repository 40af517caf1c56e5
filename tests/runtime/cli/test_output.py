"""What the commands print."""

import dataclasses
import json
import os
import re

import pytest

import runtime
from runtime.cli._main import commands
from runtime.cli._plans import default_route
from runtime.cli._status import describe_status
from runtime.model._cluster_file import load_config
from tests.e2e.shell import CHECKOUT
from tests.runtime.cli.test_manners import all_commands

MANUAL = (CHECKOUT / "docs/reference/commands.md").read_text()

pytestmark = pytest.mark.usefixtures("no_leaks")


def test_python_m_runtime_lists_the_commands(shell):
    assert set(commands.commands) <= set(shell.python("-m", "runtime").succeeds().split())


def test_stop_with_nothing_running_is_no_failure(shell):
    assert "Nothing is running" in shell.runtime("stop").succeeds()
    assert not shell.home.exists()


def test_status_as_json_and_as_tables(running):
    status = json.loads(running.runtime("status", "--json").succeeds())
    assert status == running.status()
    [node] = status["nodes"]
    assert node["resources"].pop("memory") > 0 == node["used"].pop("memory")
    assert (node["state"], node["resources"], node["used"]) == (
        "alive",
        {"CPU": 3, "GPU": 2},
        {"CPU": 0, "GPU": 0},
    )
    assert status["demands"] == status["deployments"] == []
    text = running.runtime("status").succeeds()
    assert f"{status['head']['address']} (pid {status['head']['pid']})" in text
    row = node["id"], "alive", node["pid"], node["release"], status["http_url"], "0/3 CPU, 0/2 GPU"
    assert re.search(" +".join(map(str, row)), text)


def test_tree_indents_children_and_survives_an_ascii_terminal(running):
    running.runtime("deploy", "app.py:Hidden", "--name", "café").succeeds()
    text = running.runtime("tree", PYTHONIOENCODING="ascii").succeeds()
    running.runtime("undeploy", "café").succeeds()
    assert re.search(r"^  Controller.*\n    Deployment\(caf\\xe9\) +running", text, re.MULTILINE)


def test_a_closed_pipe_is_not_an_error_message(running):
    reader, writer = os.pipe()
    os.close(reader)
    job = running.runtime("status", stdout=writer)
    os.close(writer)
    assert (job.wait(), job.errors) == (1, "")


def test_status_shows_waiting_work_and_spells_out_control_characters():
    replica = runtime.ReplicaStatus("abcdef123", "starting", "v1", None, None, 0)
    status = runtime.Status(
        runtime.HeadStatus(1, "ws://head:1"),
        None,
        [],
        [runtime.Demand({"GPU": 1}, 2, "busy")],
        [runtime.DeploymentStatus("model", "degraded", "v1", "/m", 2, [replica], "bad\x1b[2J\nand more")],
        grpc_address="head:9000",
    )
    rows = [line.split() for line in describe_status(status)]
    assert ["model", "degraded", "0/2", "/m", r"bad\x1b[2J"] in rows
    assert ["model", "abcdef", "starting", "v1", "0"] in rows
    assert ["gRPC", "head:9000"] in rows
    assert ["1", "GPU", "2", "busy"] in rows


@pytest.mark.parametrize(("name", "route"), [("Embedder", "/embedder"), ("my model/2", "/my-model-2")])
def test_default_route(name, route):
    assert default_route(name) == route


def test_the_manual_has_every_command_and_option():
    for path, command in all_commands():
        row = re.search(rf"^\| `{' '.join(path)}\b.*", MANUAL, re.MULTILINE)[0]
        if hasattr(command, "commands"):
            continue
        options = {option for each in command.params for option in each.opts if option.startswith("--")}
        assert options <= set(re.findall(r"--[a-z-]+", row))


def test_the_manual_has_every_setting_with_its_default(tmp_path):
    sample = re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1]
    (tmp_path / "cluster.toml").write_text(sample)
    assert load_config(tmp_path / "cluster.toml")[0] == runtime.Settings()
    names = [field.name for field in dataclasses.fields(runtime.Settings)]
    assert re.findall(r"^(\w+) = ", sample, re.MULTILINE) == ["version", *names]
