"""What holds for the stored RUNTIME_HOME of every release."""

import re
from pathlib import Path

import pytest

from tests.releases.stores import read_store

HERE = Path(__file__).parent
HOMES = sorted(str(each.relative_to(HERE)) for each in HERE.glob("v*_*/.homes/*"))


def test_every_release_has_homes():
    assert {Path(each).parts[0] for each in HOMES} == {each.name for each in HERE.glob("v*_*")} != set()


@pytest.mark.parametrize("home", HOMES)
def test_a_home_names_no_folder_of_the_machine_that_made_it(home):
    files = [each for each in (HERE / home).rglob("*") if each.is_file()]
    contents = [read_store(HERE / home / "head.sqlite"), *(each.read_bytes() for each in files)]
    assert re.findall(rb"(?<!\w)/(?:home|opt|root|tmp|usr|var|Users)/[\w./-]+", b"\n".join(contents)) == []
