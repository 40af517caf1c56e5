"""What the manual points to exists: its pages, their headings, files of the source, and commands."""

import os
import re
import shlex
import tomllib

import pytest
from packaging.specifiers import SpecifierSet

from tests.manual import DOCS, PAGES, ROOT, examples, prose
from tests.runtime.cli.test_manners import check_parses


def links_in(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_every_link_resolves(page):
    for link in links_in(page):
        path, _, anchor = link.partition("#")
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in anchors_in(os.path.relpath(target, DOCS)), link


def test_the_index_lists_every_page():
    assert {"../README.md", "README.md", *links_in("README.md")} == set(PAGES)


def test_the_architecture_names_every_folder_and_only_files_that_exist():
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", prose("reference/architecture.md")))
    for path in named:
        assert any((ROOT / folder / path).exists() for folder in ("", "actors", "runtime")), path
    packages = [file.parent for top in ("actors", "runtime") for file in (ROOT / top).glob("*/__init__.py")]
    assert {f"{each.relative_to(ROOT)}/" for each in packages} <= named


def test_the_architecture_names_only_classes_that_exist():
    source = "".join(file.read_text() for top in ("actors", "runtime") for file in (ROOT / top).rglob("*.py"))
    named = set(re.findall(r"`([A-Z][a-z]\w+)`", prose("reference/architecture.md")))
    assert len(named) > 20
    assert named - set(re.findall(r"^class (\w+)", source, re.MULTILINE)) == set()


def test_every_command_line_parses():
    scripts = [script for page in PAGES for kind in ("sh", "console") for script in examples(page, kind)]
    lines = re.findall(r"^(?:\$ |\w+=\S+ )?(runtime [^&\n]*)", "".join(scripts), re.MULTILINE)
    assert len(lines) > 20
    for line in lines:
        check_parses(shlex.split(line, comments=True))


def test_the_package_and_the_manual_name_the_same_versions_of_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    versions = re.findall(r"Python :: (3\.\d+)", " ".join(project["classifiers"]))
    allowed = SpecifierSet(project["requires-python"]).filter(f"3.{minor}" for minor in range(30))
    assert list(allowed) == versions
    for file in "README.md", "docs/tutorial.md", "constraints.txt":
        assert f"Python {versions[0]} to {versions[-1]}" in (ROOT / file).read_text(), file
