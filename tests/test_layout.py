"""The rules of the layout that import-linter, which holds the layers, cannot express."""

import ast
import functools
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import grimp

import actors
import actors.basics

ROOT = Path(__file__).parents[1]


@functools.cache
def imports_in(file):
    """Each imported module, with the name that is taken from it, if any. `wire.Name` counts as an import."""
    found = set()
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Import():
                found |= {(alias.name, None) for alias in node.names}
            case ast.ImportFrom():
                found |= {(node.module, alias.name) for alias in node.names}
            case ast.Attribute(value=ast.Name(id="wire")):
                found.add(("actors.wire", node.attr))
    return found


def imports_of(package):
    return {each for file in (ROOT / package).rglob("*.py") for each in imports_in(file)}


def exports_of_the_wire():
    statements = ast.parse((ROOT / "actors/wire.py").read_text()).body
    imports = [each for each in statements if isinstance(each, ast.ImportFrom) and "actors" in each.module]
    functions = {each.name for each in statements if isinstance(each, ast.FunctionDef)}
    return functions | {alias.name for each in imports for alias in each.names}


def test_runtime_uses_only_the_public_names_of_actors():
    used = {(module, name) for module, name in imports_of("runtime") if module.partition(".")[0] == "actors"}
    public = {("actors", name) for name in (None, *actors.__all__)}
    public |= {("actors.wire", name) for name in (None, *exports_of_the_wire())}
    public |= {("actors.basics", name) for name in actors.basics.__all__}
    for_testing = {each for each in imports_of("runtime/testing") if each[0].startswith("actors.testing.")}
    assert used
    assert used - public - for_testing == set()


def test_the_wire_exports_nothing_that_goes_unused():
    used = imports_of("runtime")
    assert exports_of_the_wire() == {name for module, name in used if module == "actors.wire"}


def test_no_circle_of_imports_joins_two_folders():
    graph = grimp.build_graph("actors", "runtime", cache_dir=None)

    def folder_of(module):
        return module if ROOT.joinpath(*module.split(".")).is_dir() else module.rpartition(".")[0]

    imported_folders = defaultdict(set)
    for module in graph.modules:
        folders = set(map(folder_of, graph.find_modules_directly_imported_by(module)))
        imported_folders[folder_of(module)] |= folders - {folder_of(module)}
    assert "runtime.services" in imported_folders["runtime.client"]
    graphlib.TopologicalSorter(imported_folders).prepare()


def test_every_folder_says_what_it_holds():
    files = [file for package in ("actors", "runtime") for file in (ROOT / package).rglob("__init__.py")]
    assert len(files) > 30
    assert [file for file in files if not ast.get_docstring(ast.parse(file.read_text()))] == []


def test_a_client_loads_no_other_process_and_a_worker_loads_no_daemon():
    def layers_loaded_by(statement):
        command = [sys.executable, "-c", f"import sys\n{statement}\nprint(*sys.modules)"]
        modules = subprocess.check_output(command, text=True).split()
        return {each.split(".")[1] for each in modules if each.startswith("runtime.")}

    shared = {"base", "model", "services", "client"}
    assert layers_loaded_by("from runtime import *") == {*shared, "launch"}
    assert layers_loaded_by("import runtime.worker._main; runtime.current_cluster") == {*shared, "worker"}


def test_modules_that_promise_no_io_and_no_clock_import_neither():
    files = [file for package in ("actors", "runtime") for file in (ROOT / package).rglob("*.py")]
    pure = [file for file in files if "no clock" in file.read_text().partition("\n")[0]]
    assert len(pure) > 10
    for file in pure:
        imported = {module.partition(".")[0] for module, _ in imports_in(file)}
        assert not imported & {"asyncio", "os", "socket", "sqlite3", "subprocess", "time", "trio"}, file


def test_a_script_starts_its_private_cluster_before_it_imports_what_is_slow():
    uses = "actors.Actor, actors.stream, runtime.endpoint, runtime.Settings, runtime.open_cluster"
    program = f"import sys, actors, runtime; {uses}; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "runtime.launch._starter" in modules
    slow = {
        "actors._local",
        "actors._remote",
        "actors._values.codec",
        "runtime.services",
        "cattrs",
        "tomllib",
    }
    assert modules & slow == set()


def test_the_classes_that_are_imported_late_have_their_public_names_once_they_can_be_sent():
    for first in "import actors.wire", "import actors.sync", "import actors.testing":
        program = f"{first}; print(vars(actors)['ChildInfo'].__module__)"
        assert subprocess.check_output([sys.executable, "-c", program], text=True) == "actors\n"
