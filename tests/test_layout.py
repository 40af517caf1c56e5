"""The direction of imports between the packages."""

import ast
from pathlib import Path

import actors
import actors.wire

ROOT = Path(__file__).parents[1]


def imports_of(package):
    """Each imported module, with the name that is taken from it, if any."""
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from ((alias.name, None) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.module, alias.name) for alias in node.names)


def test_actors_never_imports_runtime():
    packages = {module.partition(".")[0] for module, _ in imports_of("actors")}
    assert "trio" in packages
    assert "runtime" not in packages


def test_runtime_uses_only_the_public_names_of_actors():
    used = {(module, name) for module, name in imports_of("runtime") if module.partition(".")[0] == "actors"}
    public = {(each.__name__, name) for each in (actors, actors.wire) for name in (None, *each.__all__)}
    assert used
    assert used - public == set()
