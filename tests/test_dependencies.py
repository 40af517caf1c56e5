"""pyproject.toml against the source, the tested versions and the Dockerfile."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.test_layout import ROOT, imports_in

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {name: lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"}
DECLARED = {
    canonicalize_name(each.name): each.specifier
    for lines in (PROJECT["dependencies"], *EXTRAS.values())
    for each in map(Requirement, lines)
}


def test_every_library_that_is_imported_is_declared():
    providers, undeclared = packages_distributions(), set()
    files = [file for package in ("actors", "runtime") for file in (ROOT / package).rglob("*.py")]
    for file in files:
        undeclared |= {
            top
            for module, _ in imports_in(file)
            if (top := module.partition(".")[0]) not in {"actors", "runtime", *sys.stdlib_module_names}
            and not any(canonicalize_name(each) in DECLARED for each in providers.get(top, ()))
        }
    # These are imported only for values of their own types, so the user has installed them.
    of_values = {file.stem for file in (ROOT / "actors/_values/libraries").glob("*.py")}
    assert undeclared - of_values - {"PIL", "pydantic_core"} <= {"annotationlib"}, (
        "which came with Python 3.14"
    )


def test_every_dependency_has_a_lower_bound_and_allows_the_tested_version():
    tested = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    for name, specifier in DECLARED.items():
        assert ">=" in str(specifier) and tested[name] in specifier, name
    for name in "trio", "trio-websocket", "uvicorn", "websockets":
        assert "<" in str(DECLARED[name]), f"we use the internals of {name}"


def test_the_dockerfile_names_files_and_extras_that_exist():
    text = (ROOT / "deploy/Dockerfile").read_text()
    copied = {
        name for line in re.findall(r"^COPY ([^-].*) \S+$", text, re.MULTILINE) for name in line.split()
    }
    assert copied >= {"pyproject.toml", PROJECT["readme"], "actors", "runtime"}
    assert all((ROOT / name).exists() for name in copied)
    assert set(re.search(r"EXTRAS=(\S+)", text)[1].split(",")) <= EXTRAS.keys()
