import pytest

from runtime.client.code._target import TargetError, import_target

GREETER = "from {} import WORD\ndef greet():\n    return WORD"


@pytest.mark.parametrize(
    ("target", "files"),
    [
        ("app:greet", {"app.py": GREETER.format("words"), "words.py": "WORD = 'hi'"}),
        ("dir/my-app.py:greet", {"dir/my-app.py": GREETER.format("words"), "dir/words.py": "WORD = 'hi'"}),
        (
            "src/pkg/app.py:greet",
            {"src/pkg/app.py": GREETER.format("."), "src/pkg/__init__.py": "WORD = 'hi'"},
        ),
        ("runtime.py:greet", {"runtime.py": GREETER.format("words"), "words.py": "WORD = 'hi'"}),
    ],
)
def test_a_target_can_be_shipped(project, target, files):
    project.write(files)
    assert import_target("shipping:ship")(import_target(target)) == "hi"


@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [
        ("app.py", "", "as in app.py:MyClass"),
        ("app.py:", "", "as in app.py:MyClass"),
        ("ap.py:A", "", "no file ap.py .*Did you mean app.py"),
        ("nowhere.app:A", "", "no module 'nowhere.app'"),
        ("app.py:embeder", "class Embedder: ...", "has no 'embeder'. Did you mean Embedder"),
        ("app:Model", "from pathlib import Path\nclass Embedder: ...", "Its classes are: Embedder.$"),
        ("app:A", "\nimport absent", "app.py, line 2: ModuleNotFoundError: No module named 'absent'"),
        ("app.py:A", "import json\njson.loads('')", "app.py, line 2: JSONDecodeError"),
        ("app.py:A", "raise ValueError('two\\nlines')", "line 1: ValueError: two lines"),
        ("app.py:A", "\n\ndef (", "app.py, line 3: SyntaxError"),
        ("app.py:A", "import sys\nsys.exit(2)", "app.py, line 2: it called sys.exit.2."),
        (
            "app.py:A",
            "from runtime.client.code import _guard\n_guard.check_not_loading_script()",
            "app.py starts its",
        ),
    ],
)
def test_a_bad_target_gets_one_line(project, target, source, expected):
    project.write({"app.py": source})
    with pytest.raises(TargetError, match=expected) as caught:
        import_target(target)
    assert "\n" not in str(caught.value)
