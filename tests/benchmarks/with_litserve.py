"""LitServe: one worker, with its fast queue and no access log. It takes JSON, so only empty rows apply."""

import os
import socket
import subprocess
import sys
import time

import litserve

from tests.benchmarks import timing

PORT = 8000  # free, since the network is this process's own


class Echo(litserve.LitAPI):
    def predict(self, payload):
        return len(payload)


def serve():
    server = litserve.LitServer(Echo(), accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", PORT, log_level="warning", generate_client_file=False, access_log=False)


def wait_until_listening():
    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return
        time.sleep(0.1)
    raise TimeoutError("LitServe did not start")


if __name__ == "__main__":
    if sys.argv[1] == "server":
        serve()
    else:
        # It ends with the namespace.
        subprocess.Popen([sys.executable, "-m", __spec__.name, "server"], stdout=subprocess.DEVNULL)
        wait_until_listening()
        timing.measure_from_outside("json", f"http://127.0.0.1:{PORT}/predict")
        os._exit(0)
