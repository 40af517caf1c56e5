"""An import under `TYPE_CHECKING` never runs in plain Python, so whatever it does must not end a receiver."""

import importlib
import sys

from actors._base.class_names import find_annotated_class
from actors._base.source_imports import names_for_type_checkers, note_unresolved_annotation

SOURCE = """
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from exiting_script import Options
"""


def test_a_module_that_exits_when_imported_only_leaves_its_class_unknown(tmp_path, monkeypatch, capsys):
    (tmp_path / "exiting_script.py").write_text("print('imported'); raise SystemExit(2)")
    (tmp_path / "annotated_module.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = vars(importlib.import_module("annotated_module"))
    del sys.modules["annotated_module"]
    note_unresolved_annotation(namespace)
    assert find_annotated_class("exiting_script:Options") is None
    assert names_for_type_checkers(namespace, {"Options"}) == {}
    assert capsys.readouterr().out.count("imported") == 2
