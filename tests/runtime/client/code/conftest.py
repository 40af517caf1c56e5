import os
import subprocess
import sys
import textwrap

import pytest

from actors.testing._leaks import check_process_leaks

# What a client and a worker do with each other, without a cluster in between. `ship` loads the
# target in a new interpreter that cannot see the project, and returns what calling it gives there.
SHIPPING = '''
import os, subprocess, sys
from pathlib import Path
from runtime.client.code._capture import capture
from runtime.model._bundle import unpack

WORKER = """
import sys, trio
from pathlib import Path
from runtime.client.code._load import load
from runtime.model._bundle import CodePath
async def main():
    try:
        print(load(eval(sys.argv[1]), Path(sys.argv[2]))())
    except Exception as error:
        print(f"{type(error).__name__}: {error}")
trio.run(main)
"""

def ship(target, also=()):
    path, bundle = capture(target, also)
    folder = unpack(bundle, Path(os.environ["CACHE"]))
    command = [sys.executable, "-P", "-c", WORKER, repr(path), str(folder)]
    return subprocess.check_output(command, cwd="/", text=True).strip()
'''


class Project:
    def __init__(self, root):
        self.root = root

    def write(self, files):
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(content))

    def python(self, *arguments):
        result = subprocess.run([sys.executable, *arguments], cwd=self.root, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder. Whatever a test imports from it is forgotten afterwards."""
    installed = Project(tmp_path / "site-packages")
    installed.write({"shipping.py": SHIPPING})
    monkeypatch.setenv("PYTHONPATH", str(installed.root), prepend=os.pathsep)
    monkeypatch.setenv("CACHE", str(tmp_path / ".cache"))
    root = tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", [*sys.path, str(installed.root)])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    modules_before = set(sys.modules)
    with check_process_leaks():
        yield Project(root)
    for name in set(sys.modules) - modules_before:
        if str(tmp_path) in repr(sys.modules[name]):
            del sys.modules[name]
