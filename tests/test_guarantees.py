"""The page of guarantees names tests that exist, and its example does what it says."""

import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import actors

TESTS = Path(__file__).parent
PAGE = (TESTS.parent / "docs/reference/guarantees.md").read_text()


def test_every_guarantee_names_a_test_that_exists():
    sources = "".join(file.read_text() for file in TESTS.rglob("test_*.py"))
    existing = set(re.findall(r"^(?:async )?def (test_\w+)", sources, re.MULTILINE))
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - existing == set()

    guarantees = re.findall(r"^- \*\*.*\n(?:  .*\n)*", PAGE, re.MULTILINE)
    assert len(guarantees) > 40
    assert [each for each in guarantees if "`test_" not in each] == []


async def test_the_example_fences_out_an_earlier_incarnation(supervisor, tmp_path):
    names = {"actors": actors, "sqlite3": sqlite3}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    incarnations = []

    class Ledger(names["Ledger"]):
        def __init__(self, path: str):
            super().__init__(path)
            incarnations.append(self)

    with closing(sqlite3.connect(tmp_path / "bank")) as database:
        database.executescript("CREATE TABLE account (balance, fence); INSERT INTO account VALUES (0, 0)")
        ledger = await supervisor.spawn(Ledger, str(tmp_path / "bank"))
        await ledger.deposit(1)
        await actors.kill(ledger)
        await ledger.deposit(10)
        with pytest.raises(PermissionError):
            await incarnations[0].deposit(100)
        assert database.execute("SELECT * FROM account").fetchall() == [(11, 2)]
    for each in incarnations:
        each.database.close()
