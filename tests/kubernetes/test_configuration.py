"""What is checked before anything starts. No server is needed."""

import json
import shutil
import subprocess
import sys

import pytest

import runtime
from runtime.autoscaler.providers import Invitation, NodeType
from runtime.autoscaler.providers._pods import Template
from runtime.model._cluster_file import load_config
from tests.kubernetes.control_plane import MANIFESTS

KUBECONFIG = {
    "current-context": "a",
    "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    "clusters": [{"name": "a", "cluster": {"server": "http://127.0.0.1:1"}}],
    "users": [{"name": "a", "user": {"token": "hunter2"}}],
}
PLUGIN = '"exec": {"apiVersion": "client.authentication.k8s.io/%s", "command": "%s"}'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgresql://127.0.0.1:1/none")
    shutil.copytree(MANIFESTS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "kubeconfig").write_text(json.dumps(KUBECONFIG))
    replace(tmp_path / "cluster.toml", "[provider]", '[provider]\nkubeconfig = "kubeconfig"')
    return tmp_path


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_the_example_loads_with_paths_relative_to_its_file(folder):
    tables = load_config(folder / "cluster.toml").scaling
    assert tables["provider"]["template"] == str(folder / "node.yaml")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("cluster.toml", 'cluster = "demo"', "", "cluster is missing"),
        ("cluster.toml", '"demo"', '"My demo"', "lower-case"),
        ("cluster.toml", '"demo"', "1", "in quotes"),
        ("cluster.toml", 'template = "node.yaml"', "", "small. has no template"),
        ("cluster.toml", "max = 2", 'max = 2\ntemplate = "gpu.yaml"', "gpu.yaml: it cannot be read"),
        ("cluster.toml", "node.yaml", "head.yaml", "not one YAML document"),
        ("cluster.toml", 'kubeconfig = "kubeconfig"', "", "kubeconfig is missing"),
        ("cluster.toml", "[provider]", '[provider]\ncontext = "b"', "Context 'b' not found"),
        ("kubeconfig", '"hunter2"', '"hunter2" [', "kubeconfig cannot be used"),
        ("kubeconfig", '"token": "hunter2"', PLUGIN % ("v2", "sh"), "apiVersion must be"),
        ("kubeconfig", '"token": "hunter2"', PLUGIN % ("v1", "./absent"), "absent is not installed"),
        (
            "node.yaml",
            "image:",
            "resources: {limits: {nvidia.com/gpu: 0}}\n      image:",
            "offers 1 GPU, but",
        ),
        ("node.yaml", "image:", "ports: [{name: a, containerPort: 9000}]\n      image:", "a port named grpc"),
        ("node.yaml", "kind: Pod", "kind: Job", "not a Pod"),
        ("node.yaml", "securityContext", "securityContex", r"no spec.containers\[0\].securityContex;"),
        ("node.yaml", ": 70", ": soon", "terminationGracePeriodSeconds"),
        ("node.yaml", "- name: node", "- name: main", "no container is named node"),
        ("node.yaml", "image: your-image", "", "has no image"),
        ("node.yaml", "spec:", "metadata: {namespace: a}\nspec:", "has a namespace"),
        ("node.yaml", "spec:", "metadata: {labels: {version: 2}}\nspec:", "labels.version is not text"),
        ("node.yaml", "spec:", "spec:\n  restartPolicy: Always", "remove restartPolicy"),
        ("node.yaml", "image:", "args: [a]\n      image:", "remove args"),
        ("node.yaml", "image:", "env: [{name: RUNTIME_TOKEN, value: hunter2}]\n      image:", "the Secret"),
    ],
)
def test_a_mistake_is_explained_in_one_line(folder, file, old, new, message):
    replace(folder / file, old, new)
    with pytest.raises(runtime.ConfigError, match=message) as raised:
        load_config(folder / "cluster.toml")
    assert "\n" not in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_the_templates_command_and_resources_are_kept(folder):
    extra = "command: [tini, --]\n      resources: {limits: {cpu: 1}}\n      env:\n      image:"
    replace(folder / "node.yaml", "image:", extra)
    pod = Template(folder / "node.yaml").fill("a", {}, ["runtime"], {"CPU": 2, "memory": 5}, "secret")
    [container] = pod.to_dict()["spec"]["containers"]
    assert container["command"][:3] == ["tini", "--", "runtime"]
    assert container["resources"] == {"limits": {"cpu": "1", "memory": "5"}}


def test_the_templates_ports_and_probe_are_kept(folder):
    for line in "ports: [{name: http, containerPort: 80}]", "readinessProbe: {tcpSocket: {port: 80}}":
        replace(folder / "node.yaml", "image:", f"{line}\n      image:")
    [container] = Template(folder / "node.yaml").fill("a", {}, [], {}, "secret").spec.containers
    assert container.command == ["--http-port", "80", "--grpc-port", "9000"]
    assert {each.name: each.containerPort for each in container.ports} == {"http": 80, "grpc": 9000}
    assert container.readinessProbe.httpGet is None


@pytest.mark.parametrize(
    ("written", "gpus", "limits", "is_hidden"),
    [
        ("{}", 0, {}, True),
        ("{}", 2, {"nvidia.com/gpu": "2"}, False),
        ("{limits: {nvidia.com/mig-1g.5gb: 1}}", 1, {"nvidia.com/mig-1g.5gb": "1"}, False),
        ("{limits: {amd.com/gpu: 1}}", 1, {"amd.com/gpu": "1"}, False),
        ("{claims: [{name: gpu}]}", 1, {}, False),
    ],
)
def test_a_pod_gets_only_its_own_gpus(folder, written, gpus, limits, is_hidden):
    replace(folder / "node.yaml", "image:", f"resources: {written}\n      image:")
    node_type = NodeType("a", {"GPU": gpus} if gpus else {})
    command = Invitation("ws://127.0.0.1:1", "token").command(node_type, "a")
    [container] = (
        Template(folder / "node.yaml").fill("a", {}, command, node_type.resources, "t").spec.containers
    )
    assert (container.resources.limits or {}) == limits
    assert json.loads(command[command.index("--resources") + 1]) == {"GPU": gpus}
    variables = {each.name: each.value for each in container.env}
    assert variables.get("NVIDIA_VISIBLE_DEVICES") == ("void" if is_hidden else None)


def test_without_the_library_the_error_names_the_extra(folder):
    code = "import sys; sys.modules['lightkube'] = None; from runtime.cli import main; main()"
    command = [sys.executable, "-c", code, "start", "--config", folder / "cluster.toml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 3
    assert "pip install 'trio-actors[kubernetes]'" in result.stderr


def test_a_template_that_names_its_own_tls_files_gets_no_secret_mounted(folder):
    replace(folder / "node.yaml", "image:", "env: [{name: RUNTIME_TLS_CA, value: /csi/ca.crt}]\n      image:")
    pod = Template(folder / "node.yaml").fill("a", {}, ["runtime"], {}, "token", "tls")
    assert [each.name for each in pod.spec.volumes] == ["shm"]
    assert [each.name for each in pod.spec.containers[0].env if "TLS" in each.name] == ["RUNTIME_TLS_CA"]
