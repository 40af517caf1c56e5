import os
import subprocess
import sys
import textwrap

import pytest


class Program:
    """A user's project. The cluster is already running, so it inherits nothing from the program."""

    def __init__(self, root, home):
        self.root = root
        self.environment = os.environ | {"RUNTIME_HOME": str(home)}

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(textwrap.dedent(content))

    def run(self, *arguments, succeeds=True):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.root, env=self.environment, capture_output=True, text=True)
        assert (done.returncode == 0) == succeeds, done.stderr
        return done


@pytest.fixture
def program(shared_cluster, tmp_path):
    return Program(tmp_path / "project", shared_cluster.home.path)
