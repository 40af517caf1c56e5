"""The direction of imports between the packages."""

import ast
import functools
from pathlib import Path

import pytest

import actors
import actors.wire

ROOT = Path(__file__).parents[1]

ACTORS_LAYERS = ["_base", "_values", "_transport", "_calls", "_local", "_remote", "_bridge", "testing"]

MAY_IMPORT = {
    "actors": " ".join(ACTORS_LAYERS),
    **{f"actors.{layer}": " ".join(ACTORS_LAYERS[:index]) for index, layer in enumerate(ACTORS_LAYERS)},
    "runtime": "autoscaler code envs head jobs node observe serve tasks",
    "runtime.autoscaler": "head",
    "runtime.cli": "autoscaler code dashboard envs head jobs logs observe serve",
    "runtime.client.code": "",
    "runtime.dashboard": "head jobs logs observe",
    "runtime.envs": "code head logs node",
    "runtime.head": "autoscaler code dashboard jobs logs node observe serve",
    "runtime.jobs": "envs head",
    "runtime.logs": "head",
    "runtime.node": "autoscaler code envs head logs observe serve tasks",
    "runtime.observe": "head logs node serve tasks",
    "runtime.serve": "envs head node",
    "runtime.tasks": "code envs head",
}
"""The subpackages that each folder may use, beside the modules at the top of its package. Some use each
other, because an actor's class is also the type of its refs."""


@functools.cache
def imports_in(file):
    """Each imported module, with the name that is taken from it, if any."""
    found, statements = set(), [ast.parse(file.read_text())]
    for node in statements:
        if isinstance(node, ast.Import):
            found |= {(alias.name, None) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {(node.module, alias.name) for alias in node.names}
        statements += (each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr))
    return found


def imports_of(package):
    return {each for file in (ROOT / package).rglob("*.py") for each in imports_in(file)}


def folder_of(parts):
    return ".".join(parts[:2]) if ROOT.joinpath(*parts[:2]).is_dir() else parts[0]


def test_actors_never_imports_runtime():
    packages = {module.partition(".")[0] for module, _ in imports_of("actors")}
    assert "trio" in packages
    assert "runtime" not in packages


def test_runtime_uses_only_the_public_names_of_actors():
    used = {(module, name) for module, name in imports_of("runtime") if module.partition(".")[0] == "actors"}
    public = {(each.__name__, name) for each in (actors, actors.wire) for name in (None, *each.__all__)}
    assert used
    assert used - public == set()


def test_the_wire_exports_nothing_that_goes_unused():
    used = imports_of("runtime")
    assert set(actors.wire.__all__) == {name for module, name in used if module == "actors.wire"}


@pytest.mark.parametrize("package", ["actors", "runtime"])
def test_each_folder_imports_only_those_that_it_may(package):
    for file in set((ROOT / package).rglob("*.py")) - {ROOT / "runtime/__main__.py"}:
        folder = folder_of(file.relative_to(ROOT).parts)
        allowed = {package, folder, *(f"{package}.{each}" for each in MAY_IMPORT[folder].split())}
        names = (f"{module}.{name}".split(".") for module, name in imports_in(file))
        assert {folder_of(parts) for parts in names if parts[0] == package} <= allowed, file


def test_modules_that_promise_no_io_and_no_clock_import_neither():
    files = [file for package in ("actors", "runtime") for file in (ROOT / package).rglob("*.py")]
    pure = [file for file in files if "no clock" in file.read_text().partition("\n")[0]]
    assert len(pure) > 10
    for file in pure:
        imported = {module.partition(".")[0] for module, _ in imports_in(file)}
        assert not imported & {"asyncio", "os", "socket", "sqlite3", "subprocess", "time", "trio"}, file
