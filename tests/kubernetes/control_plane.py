"""A real kube-apiserver and etcd on loopback, with RBAC on and the manifests of deploy/ applied."""

import contextlib
import json
import os
import secrets
import socket
import ssl
import subprocess

import httpx
import yaml

from tests.e2e.shell import CHECKOUT, wait_until

MANIFESTS = CHECKOUT / "deploy/kubernetes"
NAMESPACE = "/api/v1/namespaces/actors"
PODS = f"{NAMESPACE}/pods"


class ControlPlane:
    def __init__(self, folder, port):
        self.port = port
        self.url = f"https://127.0.0.1:{port}"
        self.certificate = folder / "apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        self.admin_token = secrets.token_hex()
        self.head_token = None
        self.cluster_token = secrets.token_hex()

    def request(self, method, path, body=None, *, token=None, content_type="application/json"):
        return httpx.request(
            method,
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {token or self.admin_token}", "Content-Type": content_type},
            verify=ssl.create_default_context(cafile=self.certificate),
            trust_env=False,
            timeout=30,
        )

    def create(self, path, body):
        response = self.request("POST", f"{path}?fieldValidation=Strict", body)
        assert response.is_success, response.text
        return response.json()

    def pods(self):
        return {pod["metadata"]["name"]: pod for pod in self.get(PODS)["items"]}

    def get(self, path):
        return self.request("GET", path).raise_for_status().json()

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return self.request("POST", f"{PODS}/{name}/eviction", eviction)

    def create_secret(self, name, **values):
        self.create(f"{NAMESPACE}/secrets", {"metadata": {"name": name}, "stringData": values})

    @contextlib.contextmanager
    def open_controllers(self, folder):
        """Run the real controllers that act on head.yaml. They create the heads' pods."""
        self.write_kubeconfig(folder / "admin", self.url, {"token": self.admin_token})
        command = [
            "kube-controller-manager",
            f"--kubeconfig={folder / 'admin'}",
            "--controllers=statefulset,disruption,endpointslice",
            "--leader-elect=false",
            "--secure-port=0",
        ]
        with _run(command, folder):
            yield

    def bind(self, name):
        """A pod that is on a machine is deleted gracefully."""
        self.create(f"{PODS}/{name}/binding", {"metadata": {"name": name}, "target": {"name": "machine"}})

    def set_status(self, name, status):
        path, patch = f"{PODS}/{name}/status", "application/merge-patch+json"
        self.request("PATCH", path, {"status": status}, content_type=patch).raise_for_status()

    def write_kubeconfig(self, path, url, user=None):
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": "actors"}}],
            "clusters": [
                {"name": "c", "cluster": {"server": url, "certificate-authority": str(self.certificate)}}
            ],
            "users": [{"name": "u", "user": user or {"token": self.head_token}}],
        }
        path.write_text(json.dumps(config))

    def is_ready(self):
        with contextlib.suppress(OSError, httpx.TransportError):
            return self.request("GET", "/readyz").is_success

    def install_manifests(self):
        for name in "access.yaml", "head.yaml":
            for manifest in yaml.safe_load_all((MANIFESTS / name).read_text()):
                version, namespace = manifest["apiVersion"], manifest["metadata"].get("namespace")
                group = "/api/v1" if version == "v1" else f"/apis/{version}"
                scope = f"/namespaces/{namespace}" if namespace else ""
                self.create(f"{group}{scope}/{manifest['kind'].lower()}s", manifest)
        self.create_secret("runtime-token", token=self.cluster_token)
        self.create("/api/v1/nodes", {"metadata": {"name": "machine"}})
        self.head_token = self.create(f"{NAMESPACE}/serviceaccounts/head/token", {"spec": {}})["status"][
            "token"
        ]
        self.write_kubeconfig(self.kubeconfig, self.url)
        wait_until(lambda: self.request("GET", PODS, token=self.head_token).is_success)


@contextlib.contextmanager
def open_control_plane(folder):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        client_port, peer_port, port = (each.getsockname()[1] for each in sockets)
    plane = ControlPlane(folder, port)
    clients, peers = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    (folder / "tokens.csv").write_text(f"{plane.admin_token},admin,admin,system:masters\n")
    etcd = [
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    ]
    server = [
        "kube-apiserver",
        f"--etcd-servers={clients}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        "--authorization-mode=RBAC",
        f"--token-auth-file={folder / 'tokens.csv'}",
        f"--cert-dir={folder}",
        # It makes this key for TLS before it needs one for signing.
        f"--service-account-key-file={folder / 'apiserver.key'}",
        f"--service-account-signing-key-file={folder / 'apiserver.key'}",
        f"--service-account-issuer={plane.url}",
    ]
    with _run(etcd, folder) as check_etcd, _run(server, folder) as check_server:
        wait_until(lambda: check_etcd() and check_server() and plane.is_ready())
        plane.install_manifests()
        yield plane


@contextlib.contextmanager
def _run(command, folder):
    log = folder / f"{command[0]}.log"

    def check():
        assert process.poll() is None, log.read_text()[-2000:]
        return True

    with (
        log.open("wb") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env={"PATH": os.environ["PATH"]}) as process,
    ):
        try:
            yield check
        finally:
            process.kill()
