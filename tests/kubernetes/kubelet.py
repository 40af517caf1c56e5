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
            if process is None:
                self._start(name, *pod["spec"]["containers"])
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

    def _start(self, name, container):
        self._plane.bind(name)
        home = self._folder / name
        home.mkdir()
        # The rest is inherited so that the leak check knows these processes.
        variables = {key: value for key, value in os.environ.items() if not key.startswith("RUNTIME_")}
        variables |= {"RUNTIME_HOME": str(home / "state"), "PATH": f"{RUNTIME.parent}:{os.defpath}"}
        variables |= {each["name"]: self._value_of(each) for each in container["env"]}
        command = [word.replace("$$", "$") for word in container["command"]]
        with (home / "log").open("wb") as log:
            self.processes[name] = subprocess.Popen(command, cwd=home, env=variables, stdout=log, stderr=log)
        self._plane.set_status(name, {"phase": "Running"})

    def _value_of(self, variable):
        if "value" in variable:
            return variable["value"]
        source = variable["valueFrom"]["secretKeyRef"]
        secret = self._plane.request("GET", f"{NAMESPACE}/secrets/{source['name']}").raise_for_status().json()
        return base64.b64decode(secret["data"][source["key"]]).decode()


@contextlib.contextmanager
def open_kubelet(plane, folder):
    finished = threading.Event()

    def run():
        while not finished.wait(0.2):
            kubelet.sync()

    with contextlib.closing(Kubelet(plane, folder)) as kubelet, ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield kubelet
        finally:
            finished.set()
            running.result()
