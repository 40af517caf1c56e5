"""Packs and builds an environment with the real uv, with no cluster."""

import subprocess

from runtime import Env
from runtime.client.envs._packing import pack
from runtime.model._bundle import unpack
from runtime.model._env_layout import python_of
from runtime.model._env_spec import EnvSpec
from runtime.node.envs._protocol import Request
from runtime.node.envs._venv import build_venv


class Builder:
    def __init__(self, folder):
        self.folder = folder
        self.lines = []

    async def build(self, *pip):
        spec, bundles = pack(Env(pip=pip), EnvSpec())
        self.spec = spec
        wheels = str(unpack(bundles[0], self.folder / "code")) if bundles else None
        (draft := self.folder / "draft").mkdir()
        venv = await build_venv(Request("key", spec.packages, wheels), draft, self.lines.append)
        self.venv = venv.rename(self.folder / "moved é")

    def run(self, *command):
        return subprocess.check_output(command, cwd="/", text=True).strip()

    def python(self, code):
        return self.run(python_of(self.venv), "-c", code)
