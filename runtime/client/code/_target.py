"""Importing what a command line names: `app.py:Class` or `module:Class`."""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import actors
from runtime.base._text import closest, one_line
from runtime.client.code._guard import importing_user_code
from runtime.client.code._load import put_first_on_path, run_script
from runtime.client.code._sources import is_own, is_provided, locate


class TargetError(actors.ActorError):
    """The class or function named on a command line cannot be imported. The message is one line."""


def import_target(text: str) -> Any:
    """Import the object named by "app.py:Class", "dir/app.py:Class" or "module:Class"."""
    source, colon, qualname = text.rpartition(":")
    if not (source and qualname):
        example = (source if colon else text) or "app.py"
        raise TargetError(f"{text!r} must be a file or module, a colon and a name, as in {example}:MyClass.")
    if source.endswith(".py") or "/" in source:
        found: object = _import_file(source)
    else:
        put_first_on_path(Path.cwd())
        with _explaining_failure(source):
            found = importlib.import_module(source)
    for part in qualname.split("."):
        if not hasattr(found, part):
            raise TargetError(f"{source} has no {qualname!r}.{_suggest_member(found, part)}")
        found = getattr(found, part)
    return found


def _import_file(source: str) -> ModuleType:
    file = Path(source).expanduser().resolve()
    if not file.is_file():
        siblings = (path.name for path in file.parent.glob("*.py"))
        raise TargetError(f"There is no file {source} (looked for {file}).{_suggest(file.name, siblings)}")

    root = file.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    parts = [part for part in file.relative_to(root).with_suffix("").parts if part != "__init__"]
    if file.suffix != ".py" or "." in file.stem or not parts or _is_taken(parts[0], root):
        root, parts = file.parent, []

    # The file may expect to be run from its own folder or from the current one.
    sys.path.extend(str(folder) for folder in (file.parent, Path.cwd()) if str(folder) not in sys.path)
    if parts:
        put_first_on_path(root)
    with _explaining_failure(source):
        return importlib.import_module(".".join(parts)) if parts else run_script(file, package="")


def _is_taken(top_name: str, root: Path) -> bool:
    """Whether this name means some other module, here or in a worker."""
    if is_provided(top_name):
        return True
    return top_name in sys.modules and root not in [path.resolve().parent for path in locate(top_name)]


@contextlib.contextmanager
def _explaining_failure(source: str) -> Iterator[None]:
    try:
        with importing_user_code(source):
            yield
    except actors.SpawnFailed as error:
        raise TargetError(one_line(str(error))) from error
    except (Exception, SystemExit) as error:
        raise TargetError(one_line(_describe_failure(source, error))) from error


def _describe_failure(source: str, error: BaseException) -> str:
    if hidden := _hidden_by_ours(error):
        return f"Cannot import {source}: your {hidden} has the name of a package of trio-actors. Rename it."
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return f"There is no module {source!r}, either installed or in {Path.cwd()}."
    if isinstance(error, SyntaxError) and error.filename:
        return f"Cannot import {source}: {error.filename}, line {error.lineno}: SyntaxError: {error.msg}"

    if isinstance(error, SystemExit):
        problem = f'it called sys.exit({error.code!r}); put that code under `if __name__ == "__main__":`'
    else:
        problem = f"{type(error).__name__}: {error}"
    # The last line of the user's own code is more helpful than a line deep in a library.
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if is_own(frame.f_globals.get("__name__", ""), Path(file)):
            return f"Cannot import {source}: {file}, line {line}: {problem}"
    return f"Cannot import {source}: {problem}"


def _hidden_by_ours(error: BaseException) -> Path | None:
    """Find the project's own `actors` or `runtime`, if the error came from looking for a name in ours."""
    names = [name for name in ("actors", "runtime") if f"'{name}" in str(error)]
    if not isinstance(error, ImportError | AttributeError):
        return None
    places = (Path(entry, name + ending) for name in names for entry in sys.path for ending in ("", ".py"))
    return next((each for each in places if each.exists() and each not in locate(each.stem)), None)


def _suggest_member(owner: object, wanted: str) -> str:
    members = {name: value for name, value in getattr(owner, "__dict__", {}).items() if name[:1] != "_"}
    classes = [
        name
        for name, value in members.items()
        if isinstance(value, type) and value.__module__ == getattr(owner, "__name__", None)
    ]
    return _suggest(wanted, members) or (f" Its classes are: {', '.join(classes)}." if classes else "")


def _suggest(wanted: str, names: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in names}
    close = closest(wanted, by_lower_case, cutoff=0.6)
    return f" Did you mean {by_lower_case[close]}?" if close else ""
