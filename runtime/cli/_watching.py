"""Watching source files for edits, for `runtime serve --reload`."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import trio

import actors
from runtime.cli._plans import Plan
from runtime.client.code._capture import capture

_POLL_SECONDS = 0.25


class Watch:
    def __init__(self, files: Iterable[Path] = ()) -> None:
        self._stamps: dict[Path, tuple[int, ...] | None] = {each: _stamp(each) for each in files}
        self._folders: set[Path] = set()

    def add_sources(self, plans: list[Plan]) -> None:
        for plan in plans:
            with plan.imports.active():
                self._add(_shipped_files(plan))
        self._folders.clear()

    def add_neighbours(self) -> None:
        """Also watch the modules beside the known files, because a failure's fix may be in a new one."""
        self._folders = {each.parent for each in self._stamps}
        self._add(self._neighbours())

    async def wait_changed(self) -> list[Path]:
        """Return the changed files once they stop changing, because an editor may save in steps."""
        latest = self._stamps
        while True:
            await trio.sleep(_POLL_SECONDS)
            before, latest = latest, await trio.to_thread.run_sync(self._look, abandon_on_cancel=True)
            if latest == before != self._stamps:
                changed = [each for each in latest if latest[each] != self._stamps.get(each)]
                self._stamps = latest
                return changed

    def _add(self, files: Iterable[Path]) -> None:
        # Known files keep their old stamps, so that an edit made during a reload causes another reload.
        self._stamps = {each: _stamp(each) for each in files} | self._stamps

    def _look(self) -> dict[Path, tuple[int, ...] | None]:
        return {each: _stamp(each) for each in (*self._stamps, *self._neighbours())}

    def _neighbours(self) -> Iterator[Path]:
        for folder in self._folders:
            with suppress(OSError):
                yield from (each for each in folder.glob("*.py") if not each.name.startswith("."))


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size, found.st_ino


def _shipped_files(plan: Plan) -> Iterator[Path]:
    with suppress(actors.SpawnFailed, OSError):  # Deploying the plan will report these errors.
        _, bundle = capture(plan.cls, {type(each) for each in (*plan.args, *plan.kwargs.values())})
        yield from filter(None, map(plan.imports.locate, bundle.files if bundle else ()))
        if (env := plan.options.get("env")) is not None:
            from runtime.client.envs._packing import source_files

            yield from source_files(env)
