"""The provider against a real API server, with only the rights of the manifests' Role."""

import json
import shutil
import signal
import socket
import sys
from functools import partial

import lightkube
import pytest
import trio

import actors
import runtime
from runtime.autoscaler.providers import Instance, Invitation, NodeType, _kubernetes
from runtime.autoscaler.providers._kubernetes import KubernetesProvider
from runtime.base._home import Home
from tests.clusters import eventually, is_alive, sigkill
from tests.e2e.shell import FREE_PORTS, open_shell, wait_until
from tests.kubernetes.control_plane import MANIFESTS, NAMESPACE
from tests.kubernetes.kubelet import Kubelet, keep_syncing
from tests.runtime.cast import Counter

pytestmark = pytest.mark.xdist_group("kubernetes")

GPU = NodeType("gpu", {"CPU": 1.5, "GPU": 1, "memory": 2**30}, {"price": "$(HOME)"})


def make_provider(plane, head_url="ws://127.0.0.1:1", **changes):
    options = {
        "cluster": "demo",
        "template": str(MANIFESTS / "node.yaml"),
        "kubeconfig": str(plane.kubeconfig),
    }
    provider = KubernetesProvider({key: value for key, value in (options | changes).items() if value}, [GPU])
    return provider, provider.open(Invitation(head_url, plane.cluster_token))


async def test_a_key_makes_one_pod_that_holds_no_token(plane):
    provider, opened = make_provider(plane)
    async with opened:
        await provider.launch(GPU, "gpu-1")
        await provider.launch(GPU, "gpu-1")
        assert await provider.instances() == [Instance("gpu-1", "gpu")]
    [pod] = plane.pods().values()
    [container] = pod["spec"]["containers"]
    assert pod["metadata"]["labels"] == {"runtime/cluster": "demo", "runtime/node-type": "gpu"}
    assert pod["spec"]["restartPolicy"] == "Never"
    assert container["resources"]["requests"] == {"cpu": "1500m", "memory": str(2**30), "nvidia.com/gpu": "1"}
    assert "$$(HOME)" in container["command"][container["command"].index("--labels") + 1]
    assert container["command"][-4:] == ["--http-port", "8000", "--grpc-port", "9000"]
    assert container["readinessProbe"]["httpGet"] == {"path": "/-/ready", "port": "http", "scheme": "HTTP"}
    assert plane.cluster_token not in json.dumps(pod)
    assert [each["name"] for each in pod["spec"]["volumes"]] == ["shm"], (
        "a node must not get credentials for the API"
    )


async def test_the_pods_of_a_head_with_tls_mount_its_secret(plane):
    provider, opened = make_provider(plane, "wss://127.0.0.1:1", tls_secret="certificates")
    async with opened:
        await provider.launch(GPU, "gpu-1")
    [pod] = plane.pods().values()
    [_, volume], [container] = pod["spec"]["volumes"], pod["spec"]["containers"]
    [_, mount] = container["volumeMounts"]
    assert container["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    assert (volume["name"], volume["secret"]["secretName"]) == (mount["name"], "certificates")
    assert {each["name"]: each["value"] for each in container["env"] if "value" in each} == {
        f"RUNTIME_TLS_{name}": f"{mount['mountPath']}/{key}"
        for name, key in {"CA": "ca.crt", "CERT": "tls.crt", "KEY": "tls.key"}.items()
    }
    with pytest.raises(runtime.ConfigError, match="the head has no TLS"):
        async with make_provider(plane, tls_secret="certificates")[1]:
            pass


async def test_a_later_provider_sees_its_own_clusters_pods_until_they_are_deleted(plane):
    for cluster in "demo", "other":
        provider, opened = make_provider(plane, cluster=cluster)
        async with opened:
            await provider.launch(GPU, f"gpu-{cluster}")
    plane.bind("gpu-demo")
    provider, opened = make_provider(plane)
    async with opened:
        assert await provider.instances() == [Instance("gpu-demo", "gpu")]
        await provider.terminate("gpu-demo")
        await provider.terminate("gpu-unknown")
        assert await provider.instances() == []
    assert plane.pods()["gpu-demo"]["metadata"]["deletionGracePeriodSeconds"] == 70


def container_is(phase, **state):
    container = {
        "name": "node",
        "image": "i",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": state,
    }
    return {"phase": phase, "containerStatuses": [container]}


@pytest.mark.parametrize(
    ("status", "failure"),
    [
        (container_is("Pending", waiting={"reason": "ContainerCreating"}), None),
        (
            container_is("Pending", waiting={"reason": "ImagePullBackOff", "message": "no\nimage"}),
            "its container node cannot start: ImagePullBackOff: no image",
        ),
        (
            container_is("Running", terminated={"exitCode": 137, "reason": "OOMKilled"}),
            "its container exited with code 137: OOMKilled",
        ),
        ({"phase": "Failed", "reason": "Evicted"}, "its pod failed: Evicted"),
        ({"phase": "Succeeded"}, "its pod succeeded"),
    ],
)
async def test_a_pod_that_has_ended_or_cannot_start_says_why(plane, status, failure):
    provider, opened = make_provider(plane)
    async with opened:
        await provider.launch(GPU, "gpu-1")
        plane.set_status("gpu-1", status)
        assert await provider.instances() == [Instance("gpu-1", "gpu", failure)]


async def test_the_role_allows_nothing_else(plane):
    provider, opened = make_provider(plane, namespace="default")
    async with opened:
        with pytest.raises(lightkube.ApiError, match='cannot create resource "pods"'):
            await provider.launch(GPU, "gpu-1")
        with pytest.raises(lightkube.ApiError, match='cannot delete resource "pods"'):
            await provider.terminate("gpu-1")
    for path in f"{NAMESPACE}/secrets/runtime-token", "/api/v1/pods", "/api/v1/nodes":
        assert plane.request("GET", path, token=plane.head_token).status_code == 403


async def test_in_a_pod_it_uses_the_service_account(plane, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(plane.head_token)
    (tmp_path / "namespace").write_text("actors")
    shutil.copy(plane.certificate, tmp_path / "ca.crt")
    monkeypatch.setattr(_kubernetes, "_SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    provider, opened = make_provider(plane, kubeconfig=None)
    async with opened:
        await provider.launch(GPU, "gpu-1")
    assert list(plane.pods()) == ["gpu-1"]


PLUGIN = """#!{python}
import json, os
asked = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
assert asked["apiVersion"] == "client.authentication.k8s.io/{version}" and not asked["spec"]["interactive"]
print(json.dumps(asked | {{"status": {{os.environ["FIELD"]: "{token}"}}}}))
"""


@pytest.mark.parametrize(
    ("version", "field"), [("v1", "token"), ("v1beta1", "token"), ("v1", "clientKeyData")]
)
async def test_credentials_can_come_from_an_exec_plugin(plane, tmp_path, version, field):
    (tmp_path / "plugin").write_text(
        PLUGIN.format(python=sys.executable, version=version, token=plane.head_token)
    )
    (tmp_path / "plugin").chmod(0o700)
    plugin = {
        "apiVersion": f"client.authentication.k8s.io/{version}",
        "command": "./plugin",
        "interactiveMode": "Never",
        "env": [{"name": "FIELD", "value": field}],
    }
    plane.write_kubeconfig(tmp_path / "config", plane.url, {"exec": plugin})
    provider, opened = make_provider(plane, kubeconfig=str(tmp_path / "config"))
    async with opened:
        if field == "token":
            assert await provider.instances() == []
        else:
            with pytest.raises(runtime.ConfigError, match="gave no token"):
                await provider.instances()


async def test_a_head_that_checks_names_refuses_a_shared_certificate(plane, monkeypatch):
    monkeypatch.setenv("RUNTIME_TLS_CA", "ca.crt")
    monkeypatch.setenv("RUNTIME_TLS_CHECK_NAMES", "1")
    with pytest.raises(runtime.ConfigError, match="cannot name their addresses"):
        async with make_provider(plane, "wss://127.0.0.1:1")[1]:
            pass


async def test_a_silent_server_is_given_up_on(plane, tmp_path, monkeypatch):
    monkeypatch.setattr(_kubernetes, "_CALL_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        plane.write_kubeconfig(tmp_path / "config", f"http://127.0.0.1:{silent.getsockname()[1]}")
        provider, opened = make_provider(plane, kubeconfig=str(tmp_path / "config"))
        async with opened:
            with trio.fail_after(5), pytest.raises(TimeoutError, match="did not answer"):
                await provider.instances()


CONFIG = """
[provider]
type = "kubernetes"
cluster = "demo"
template = "node.yaml"
kubeconfig = "{kubeconfig}"

[autoscaler]
idle_timeout = 1

[node_types.small]
resources = {{ CPU = 1 }}
max = 2
"""


def test_a_head_launches_adopts_replaces_and_deletes_pods(plane, tmp_path):
    async def use_an_actor(*, stop=False):
        async with runtime.connect(Home(shell.home).head_url(), token=plane.cluster_token) as cluster:
            held = await cluster.spawn(
                Counter,
                name="held",
                detached=True,
                get_existing=True,
                restart="permanent",
                resources={"CPU": 1},
            )
            pid = await held.pid()

            async def both_nodes_are_alive():
                return sum(node.state == "alive" for node in (await cluster.status()).nodes) == 2

            await eventually(both_nodes_are_alive)
            if stop:
                await actors.stop(held)
            return pid

    with keep_syncing(Kubelet(plane, tmp_path)) as kubelet, open_shell(tmp_path / "user") as shell:
        (shell.folder / "config").mkdir()
        shutil.copy(MANIFESTS / "node.yaml", shell.folder / "config")
        (shell.folder / "config/cluster.toml").write_text(CONFIG.format(kubeconfig=plane.kubeconfig))
        start = "start", *FREE_PORTS, "--cpus", "0", "--config", "config/cluster.toml"
        shell.runtime(*start, RUNTIME_TOKEN=plane.cluster_token).succeeds()
        assert not plane.pods()

        worker = trio.run(use_an_actor)
        [first] = plane.pods()

        [head] = [each.pid for each in Home(shell.home).running() if each.role == "head"]
        sigkill(head)
        wait_until(lambda: not is_alive(head))
        shell.runtime(*start).succeeds()
        assert trio.run(use_an_actor) == worker
        assert list(kubelet.processes) == [first]

        kubelet.processes[first].kill()
        wait_until(lambda: len(kubelet.processes) == 2 and first not in plane.pods())
        assert trio.run(partial(use_an_actor, stop=True)) != worker

        wait_until(lambda: not plane.pods())
        assert [each.returncode for each in kubelet.processes.values()] == [-signal.SIGKILL, 0]
