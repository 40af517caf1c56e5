"""Pages whose Python blocks, one after another, make a program."""

import re

import pytest

from tests.e2e.test_manual import ROOT, output_of


@pytest.mark.parametrize("page", ["asyncio.md", "from-ray.md"])
def test_the_program_runs(page, shared_cluster, tmp_path, monkeypatch, no_leaks):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (tmp_path / "app.py").write_text("\n".join(block for block in blocks if not block.startswith("# Ray")))
    output_of(tmp_path / "app.py")
