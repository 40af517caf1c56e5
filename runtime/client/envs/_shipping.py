"""Merging an `Env` with the inherited environment into an `EnvSpec`, and uploading its files."""

import weakref
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import trio

from runtime.base._platform import return_free_memory
from runtime.model._bundle import Bundle
from runtime.model._env import Env
from runtime.model._env_spec import EnvSpec
from runtime.services._store import StoreService


class Packed(NamedTuple):
    spec: EnvSpec | None
    bundles: tuple[Bundle, ...] = ()
    """The new bundles. The head already keeps the inherited ones, because this process uses them."""


class Shipper:
    def __init__(self, store: StoreService, ignores_envs: bool = False) -> None:
        self.inherited: EnvSpec | None = None
        """This process's environment, which the work that it starts inherits."""
        self.ignores_envs = ignores_envs
        """The workers of a simulated cluster all have the environment of the test's process."""
        self._store = store
        self._packed: dict[int, Packed] = {}
        self._packing = trio.Lock()
        self._uploading = trio.Lock()

    async def pack(self, env: Env | None) -> Packed:
        """Pack `env`, once. Otherwise a growing log among its files would cause an upload at every use."""
        if env is None:
            return Packed(self.inherited)
        if not isinstance(env, Env):
            raise TypeError(f"env must be a runtime.Env(...), not {type(env).__name__}")
        if self.ignores_envs:
            return Packed(None)
        if id(env) not in self._packed:
            async with self._packing:
                if id(env) not in self._packed:
                    self._packed[id(env)] = await self._pack(env)
                    weakref.finalize(env, self._packed.pop, id(env))
        return self._packed[id(env)]

    async def upload(self, bundles: Iterable[Bundle | None]) -> None:
        """Upload the bundles that the head does not have."""
        for bundle in bundles:
            if bundle is not None and not await self._store.has_code(bundle.digest):
                async with self._uploading:
                    if not await self._store.has_code(bundle.digest):
                        await self._store.put_code(bundle)
                        return_free_memory()

    async def _pack(self, env: Env) -> Packed:
        spec = self.inherited or EnvSpec()
        merged = {**spec.variables, **(env.env_vars or {})}
        spec = replace(spec, variables={name: value for name, value in merged.items() if value is not None})
        bundles: list[Bundle] = []
        if (env.pip, env.working_dir, env.py_modules) != (None, None, None):
            from runtime.client.envs._packing import pack

            spec, bundles = await trio.to_thread.run_sync(pack, env, spec, abandon_on_cancel=True)
        if spec.packages is not None:
            from runtime.base._pip_settings import installer_variables

            variables = installer_variables(spec.variables)
            spec = replace(spec, packages=replace(spec.packages, variables=variables))
        return Packed(None if spec == EnvSpec() else spec, tuple(bundles))
