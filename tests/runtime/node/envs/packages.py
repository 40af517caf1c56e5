"""Tiny wheels, and an index on loopback whose faults a test controls."""

import base64
import contextlib
import http.server
import importlib.metadata
import threading
import zipfile
from pathlib import Path

PASSWORD = "hunter2-of-the-index"


def make_wheel(folder, name, version="1.0", source="", *, requires=(), command=None):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Provides-Extra: more"]
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requires), ""]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nGenerator: test\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{command} = {name}:main\n" if command else "",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    wheel = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return wheel


def copy_as_wheel(folder, name):
    """Make a wheel of a pure Python package that is installed here."""
    installed = importlib.metadata.distribution(name)
    wheel = folder / f"{name.replace('-', '_')}-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for file in installed.files:
            if file.parts[0] != ".." and file.suffix != ".pyc":
                archive.writestr(str(file), file.read_binary())


class Index(http.server.ThreadingHTTPServer):
    """It wants a password, and holds every request while `answering` is clear."""

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder = folder
        self.url = f"http{'s' if tls else ''}://me:{PASSWORD}@127.0.0.1:{self.server_port}/simple"
        self.answering = threading.Event()
        self.answering.set()
        self.requests = 0

    def handle_error(self, request, client_address):
        """Installers are killed in the middle of their requests."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != "Basic " + base64.b64encode(f"me:{PASSWORD}".encode()).decode():
            return self.send_error(401)
        self.server.requests += 1
        self.server.answering.wait()
        name = Path(self.path).name
        if name.endswith(".whl"):
            body = (self.server.folder / name).read_bytes()
        else:
            wheels = self.server.folder.glob(f"{name.replace('-', '_')}-*.whl")
            body = "".join(f'<a href="/files/{each.name}">{each.name}</a>' for each in wheels).encode()
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        return self.wfile.write(body) if self.command == "GET" else None

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def open_index(folder, tls=None):
    with Index(folder, tls) as index:
        thread = threading.Thread(target=index.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield index
        finally:
            index.answering.set()
            index.shutdown()
            thread.join()
