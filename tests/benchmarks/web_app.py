"""The FastAPI app that every server is given, and bare uvicorn serving it."""

import os
import socket
import subprocess
import sys

from fastapi import FastAPI, WebSocket
from pydantic import BaseModel

from tests.benchmarks import timing


class Text(BaseModel):
    text: str


def make_app():
    app = FastAPI()

    @app.post("/size")
    async def size(body: Text) -> int:
        return len(body.text)

    @app.websocket("/echo")
    async def echo(socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            await socket.send_text(text)

    return app


def measure_uvicorn():
    """It runs on our own interpreter, so that the versions of uvicorn and FastAPI are the same as ours."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ.get("BENCHMARK_PYTHON", sys.executable), "-m", "uvicorn", "--port", str(port)]
    command += ["--loop", "uvloop", "--http", "httptools", "--no-access-log"]
    with subprocess.Popen([*command, "--factory", "tests.benchmarks.web_app:make_app"]) as server:
        try:
            timing.measure_from_outside("app", f"http://127.0.0.1:{port}")
        finally:
            server.terminate()


if __name__ == "__main__":
    measure_uvicorn()
