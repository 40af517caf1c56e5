"""Plays the scheduler and the kubelet, with no containers: a pod's command runs as a plain process."""

import base64
import contextlib
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.shell import RUNTIME
from tests.kubernetes.control_plane import NAMESPACE, PODS


class Kubelet:
    def __init__(self, plane, folder):
        self.processes = {}
        self._plane = plane
        self._folder = folder
        self._signalled = set()

    def sync(self):
        for name, pod in self._plane.pods().items():
            process = self.processes.get(name)
            if "nodeName" not in pod["spec"]:
                self._plane.bind(name)
                self._signalled.discard(name)
                self._start(name, pod)
            elif "deletionTimestamp" in pod["metadata"]:
                if process.poll() is not None:
                    self._plane.request("DELETE", f"{PODS}/{name}?gracePeriodSeconds=0").raise_for_status()
                elif name not in self._signalled:
                    self._signalled.add(name)
                    process.terminate()
            elif process.poll() is not None and pod["status"]["phase"] == "Running":
                self._plane.set_status(name, {"phase": "Failed" if process.returncode else "Succeeded"})

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def _start(self, name, pod):
        folder = self._folder / pod["metadata"]["uid"]
        folder.mkdir()
        command, variables = self._prepare(pod, folder)
        with (folder / "log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=folder, env=variables, stdout=log, stderr=log
            )
        self._plane.set_status(name, {"phase": "Running"})

    def _prepare(self, pod, folder):
        command, variables = self._read_container(pod, folder)
        return [*command, "--http-port=0", "--grpc-port=0"], variables  # These pods share one address.

    def _read_container(self, pod, folder):
        [container] = pod["spec"]["containers"]
        # The rest is inherited so that the leak check knows these processes.
        variables = {key: value for key, value in os.environ.items() if not key.startswith("RUNTIME_")}
        variables |= {"RUNTIME_HOME": str(folder / "home"), "PATH": f"{RUNTIME.parent}:{os.defpath}"}
        variables |= {each["name"]: self._value_of(each) for each in container["env"]}
        return [
            word.replace("$$", "$") for word in container["command"] + container.get("args", [])
        ], variables

    def _value_of(self, variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        secret = self._plane.get(f"{NAMESPACE}/secrets/{source['name']}")
        return base64.b64decode(secret["data"][source["key"]]).decode()


@contextlib.contextmanager
def keep_syncing(kubelet):
    finished = threading.Event()

    def run():
        while not finished.wait(0.2):
            kubelet.sync()

    with contextlib.closing(kubelet), ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield kubelet
        finally:
            finished.set()
            running.result()
