"""Pages all of whose code runs. A block that begins with imports starts a program, and others add to it."""

import re

import pytest

from tests.e2e.test_manual import ROOT, output_of


@pytest.mark.parametrize("page", ["asyncio.md", "from-ray.md"])
def test_the_programs_run(page, shared_cluster, tmp_path, monkeypatch, no_leaks):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    programs = []
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        if block.startswith("import "):
            programs.append(block)
        elif not block.startswith("# Ray"):
            programs[-1] += block
    assert programs
    for program in programs:
        (tmp_path / "app.py").write_text(program)
        output_of(tmp_path / "app.py")
