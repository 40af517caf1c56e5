"""Every name of ours that this release can store still leads to the same thing.

The stored homes use most of these names. This checks all of them, and needs no cluster.
"""

import ast
import pkgutil
import tomllib
from pathlib import Path

import pytest

import actors
import runtime
from actors.wire import current_path

STORED = tomllib.loads(Path(__file__).with_name("stored_paths.toml").read_text())


def test_public_names_are_found_by_their_old_paths():
    for old, public in STORED["public"].items():
        assert pkgutil.resolve_name(current_path(old)) is pkgutil.resolve_name(public), old


@pytest.mark.parametrize("old", STORED["private"]["paths"])
def test_a_private_name_is_found_by_its_old_path(old):
    assert pkgutil.resolve_name(current_path(old)) is not None


def test_stored_records_keep_their_names_and_fields():
    """A store would still open after an optional field was renamed, but that field's value would be lost."""
    files = [file for package in (actors, runtime) for file in Path(package.__file__).parent.rglob("*.py")]
    classes = [
        (node.name, {each.target.id for each in node.body if isinstance(each, ast.AnnAssign)})
        for file in files
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    ]
    for name, fields in STORED["records"].items():
        assert any(found == name and has >= set(fields.split()) for found, has in classes), name
