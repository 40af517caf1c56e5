"""A Trio whose private names have changed costs only the features that need them, and says so."""

from types import SimpleNamespace

import pytest

import actors
from actors._base import trio_internals
from actors._local import threads

ADVICE = "install an earlier Trio"


class Plain(actors.Actor):
    async def awaited(self) -> int:
        return 1

    @actors.blocking
    def blocks(self) -> int:
        return 2


class OnAsyncio(Plain, loop="asyncio"):
    pass


@pytest.mark.parametrize("names", [{}, {"GLOBAL_RUN_CONTEXT": object()}], ids=["gone", "changed"])
async def test_only_what_needs_them_fails(no_leaks, monkeypatch, names):
    changed = SimpleNamespace(import_module=lambda _: SimpleNamespace(**names))
    monkeypatch.setattr(trio_internals, "importlib", changed)
    threads._task_data.cache_clear()
    async with actors.open_supervisor() as supervisor:
        with pytest.raises(actors.SpawnFailed, match=f'loop="asyncio".*{ADVICE}'):
            await supervisor.spawn(OnAsyncio)
        plain = await supervisor.spawn(Plain)
        with pytest.raises(RuntimeError, match=f"blocking method.*{ADVICE}"):
            await plain.blocks()
        assert await plain.awaited() == 1
