"""Today's code takes a cluster.toml and an application file with every key of release 0.1.0."""

import json
import shutil
import socket
from pathlib import Path

import pytest

from tests.e2e.shell import FREE_PORTS, open_shell
from tests.releases.v0_1.test_store import request


@pytest.fixture
def shell(tmp_path, no_leaks):
    with open_shell(tmp_path / "shell") as opened:
        shutil.copytree(Path(__file__).with_name("project"), opened.folder, dirs_exist_ok=True)
        yield opened


def test_the_application_runs_on_the_cluster_that_the_files_describe(shell):
    shell.start("--config", "cluster.toml", "--cpus", "1")
    shell.runtime("deploy", "app.toml", SHOP_TOKEN="open-sesame", PASSED="from the shell").succeeds()
    status = json.loads(shell.runtime("status", "--json").succeeds())

    front, prices = status["deployments"]
    assert (front["state"], front["route"]) == ("ready", None)
    assert prices["version"].startswith("1.2+")
    [node] = [each for each in status["nodes"] if each["id"] == prices["replicas"][0]["node"]]
    assert node["labels"]["zone"] == "b"
    assert node["resources"] == {"CPU": 2, "memory": 4 * 1024**3, "licence": 1}
    assert node["used"] == {"CPU": 0.5, "memory": 1024**2, "licence": 0}

    url = f"{status['http_url']}/prices"
    assert request(f"{url}/price", b'{"name": "beam"}') == (200, b'"90 USD"')
    assert request(f"{url}/price", b'{"name": "beam"}', token="wrong")[0] == 401
    assert request(f"{url}/reverse", b"x" * 2000)[0] == 200
    assert request(f"{url}/reverse", b"x" * 2001)[0] == 413
    assert json.loads(request(f"{url}/environment", b"")[1]) == {
        "pip": "from a wheel",
        "py_modules": "from a module",
        "working_dir": "from the working directory",
        "env_vars": "careful",
        "pass_env": "from the shell",
    }


def test_the_kubernetes_provider_takes_its_keys(shell):
    """This complaint comes after the whole file has been read, and before the API server is contacted."""
    kubeconfig = shell.folder / "kubeconfig.yaml"
    with socket.create_server(("127.0.0.1", 0)) as server:
        kubeconfig.write_text(kubeconfig.read_text().replace("PORT", str(server.getsockname()[1])))
        complaint = shell.runtime("start", *FREE_PORTS, "--config", "kubernetes.toml").fails()
    assert "has a tls_secret, but the head has no TLS" in complaint
