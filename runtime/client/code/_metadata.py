"""The metadata of a project that is installed in editable mode, for `importlib.metadata` in a worker."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

_FILES = ("METADATA", "PKG-INFO", "entry_points.txt", "top_level.txt")


def metadata_of(sources: set[str]) -> dict[str, bytes]:
    """Return the bundle's files for each distribution whose project folder has any of these folders."""
    distributions = [each for each in _editable_distributions() if not each[0].name.startswith("trio_actors")]
    folders = {parent for each in sources if distributions for parent in Path(each, "_").resolve().parents}
    return {
        f"{info.name}/{name}": (info / name).read_bytes()
        for info, project in distributions
        if project in folders
        for name in _FILES
        if (info / name).is_file()
    }


def _editable_distributions() -> Iterator[tuple[Path, Path]]:
    for entry in map(Path, sys.path):
        if not {"site-packages", "dist-packages"} & set(entry.parts):
            # An older editable install keeps its metadata beside the code, and so does a worker's bundle.
            yield from ((info, entry.resolve()) for info in entry.glob("*.*-info"))
            continue
        for file in entry.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin = json.loads(file.read_bytes())
                if origin["dir_info"]["editable"]:
                    yield file.parent, Path(unquote(urlsplit(origin["url"]).path)).resolve()
