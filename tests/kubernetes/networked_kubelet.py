"""A kubelet whose pods each have an address, a host name, volumes and probes, though still no image."""

import shutil
import subprocess
import time
from contextlib import suppress

from tests.kubernetes.control_plane import NAMESPACE
from tests.kubernetes.kubelet import Kubelet
from tests.kubernetes.sockets import request_from

_API_NAME = "kubernetes.default.svc"

# It runs in mount and UTS namespaces of the pod's own.
_ENTER = """
set -e
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs none /run
mkdir -p /run/secrets/kubernetes.io
ln -s "$3" /run/secrets/kubernetes.io/serviceaccount
shift 3
exec "$@"
"""


class NetworkedKubelet(Kubelet):
    def __init__(self, plane, folder, machine, free_hosts, api_port):
        """`machine` sends the probes, and has the API server at `api_port`."""
        super().__init__(plane, folder)
        self.hosts = {}
        self._machine = machine
        self._free_hosts = list(free_hosts)
        self._api_port = api_port
        self._names = {_API_NAME: machine.address, "localhost": "127.0.0.1"}
        self._variables = {}
        self._next_probes = {}

    def sync(self):
        super().sync()
        for name, pod in self._plane.pods().items():
            if name in self.hosts and time.monotonic() >= self._next_probes.get(name, 0):
                period = pod["spec"]["containers"][0]["readinessProbe"]["periodSeconds"]
                self._next_probes[name] = time.monotonic() + period
                is_ready = self.probe(pod, "readinessProbe")
                self._plane.set_status(name, {"conditions": [{"type": "Ready", "status": str(is_ready)}]})

    def probe(self, pod, kind):
        [container] = pod["spec"]["containers"]
        get, address = container[kind]["httpGet"], self.hosts[pod["metadata"]["name"]].address
        [port] = [each["containerPort"] for each in container["ports"] if each["name"] == get["port"]]
        with suppress(ConnectionError):
            return request_from(self._machine, address, port, "GET", get["path"])[0] == 200
        return False

    def execute(self, name, *command):
        """As `kubectl exec` does."""
        enter = ["nsenter", f"--target={self.processes[name].pid}", "--net", "--mount", "--uts", "--wd"]
        done = subprocess.run([*enter, *command], env=self._variables[name], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def _prepare(self, pod, folder):
        name, spec = pod["metadata"]["name"], pod["spec"]
        host = self.hosts[name] = self._free_hosts.pop(0)
        self._plane.set_status(name, {"podIP": host.address, "podIPs": [{"ip": host.address}]})
        full_name = f"{name}.{spec['subdomain']}.actors.svc.cluster.local" if "subdomain" in spec else name
        self._names[full_name] = host.address
        # Every pod has this one file, which stands in for the cluster's DNS. It is never seen empty.
        (hosts_file := self._folder / "hosts").touch()
        with hosts_file.open("r+") as file:
            file.write("".join(f"{address:<16}{each}\n" for each, address in self._names.items()))

        command, variables = self._read_container(pod, folder)
        for path, volume in self._make_volumes(spec, folder).items():
            command = [word.replace(f"={path}/", f"={volume}/") for word in command]
            for variable in spec["containers"][0]["env"]:
                if (value := variable.get("value", "")).startswith(f"{path}/"):
                    variables[variable["name"]] = value.replace(path, str(volume), 1)
        variables |= {"KUBERNETES_SERVICE_HOST": _API_NAME, "KUBERNETES_SERVICE_PORT": str(self._api_port)}
        variables["PATH"] += ":/usr/sbin"
        self._variables[name] = variables
        enter = "unshare", "--mount", "--uts", "sh", "-c", _ENTER, "enter"
        host_name = full_name if spec.get("setHostnameAsFQDN") else name
        return host.command(*enter, host_name, hosts_file, folder / "account", *command), variables

    def _make_volumes(self, spec, folder):
        """Return the folder that stands for each mount's path."""
        for volume in spec["volumes"]:
            (made := folder / ("account" if "projected" in volume else volume["name"])).mkdir()
            if source := volume.get("configMap"):
                for name, text in self._plane.get(f"{NAMESPACE}/configmaps/{source['name']}")["data"].items():
                    (made / name).write_text(text)
            elif "projected" in volume:
                account = f"{NAMESPACE}/serviceaccounts/{spec['serviceAccountName']}"
                (made / "token").write_text(
                    self._plane.create(f"{account}/token", {"spec": {}})["status"]["token"]
                )
                (made / "namespace").write_text("actors")
                shutil.copy(self._plane.certificate, made / "ca.crt")
        return {each["mountPath"]: folder / each["name"] for each in spec["containers"][0]["volumeMounts"]}
