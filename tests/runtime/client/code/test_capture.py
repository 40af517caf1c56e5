import collections
import functools
import json
import math
import os
import time

import pytest
import trio

import actors
from runtime.client.code import _sources
from runtime.client.code._capture import capture
from runtime.client.code._target import import_target
from runtime.model._bundle import CodePath


class Shipped:
    @classmethod
    def where(cls):
        return __file__


@pytest.mark.parametrize("target", [collections.Counter, json.dumps, math.sqrt, trio.Event, capture])
def test_installed_code_needs_no_bundle(target):
    assert capture(target, also=[int, type(None)]) == (
        CodePath(target.__module__, target.__name__, None),
        None,
    )


def test_a_test_module_ships_and_wins_over_the_checkout(project):
    ship = import_target("shipping:ship")
    assert ship(Shipped.where).startswith(os.environ["CACHE"])


def test_a_repeat_is_fast_and_targets_share_a_bundle():
    _, bundle = capture(Shipped)
    started = time.process_time()
    for _ in range(1000):
        capture(Shipped)
    assert time.process_time() - started < 0.5
    assert capture(Shipped.where)[1] is bundle


def test_what_is_shipped_and_what_is_not(project):
    project.write(
        {
            "app.py": """
                import json, trio, runtime, spaced.inner
                try:
                    import not_installed
                except ImportError:
                    import results
                class App:
                    def method(self):
                        from package.used import thing
            """,
            "spaced/inner.py": "",
            "package/__init__.py": "",
            "package/used.py": "from . import sibling\nfrom .unrelated import thing",
            "package/sibling.py": "if True:\n    import deep.er as deeper\n'\\d'",
            "package/broken.py": "def (",
            "package/data/prompt.txt": "small",
            "package/data/weights.bin": "x" * (_sources.MAX_DATA_FILE_BYTES + 1),
            "package/.env": "SECRET=1",
            "package/.git/config": "",
            "package/__pycache__/used.pyc": "",
            "package/venv/pyvenv.cfg": "",
            "deep/__init__.py": "import app",
            "results/run.log": "",
            "unrelated.py": "",
        }
    )
    (project.root / "package/loop").symlink_to(project.root / "package")
    (project.root / "package/dangling").symlink_to("nowhere")
    os.mkfifo(project.root / "package/pipe")
    path, bundle = capture(import_target("app:App"))
    assert path == CodePath("app", "App", bundle.digest)
    assert list(bundle.files) == [
        "app.py",
        "deep/__init__.py",
        "package/__init__.py",
        "package/broken.py",
        "package/data/prompt.txt",
        "package/sibling.py",
        "package/used.py",
        "spaced/inner.py",
    ]


def test_too_much_code_is_refused_with_the_largest_files(project, monkeypatch):
    monkeypatch.setattr(_sources, "MAX_BUNDLE_BYTES", _sources.MIB)
    project.write({"big/__init__.py": "class A: ...", "big/a.csv": "x" * 600_000, "big/b.csv": "x" * 700_000})
    with pytest.raises(actors.SpawnFailed, match="limit of 1 MiB. The largest are big/b.csv .*big/a.csv"):
        capture(import_target("big:A"))


def test_what_cannot_be_imported_says_what_to_do():
    class Local: ...

    for target, expected in [
        (Local, "inside a function. Move it"),
        (lambda: None, "lambda. Define it"),
        (functools.partial(print), "has no name"),
        (json.JSONEncoder().encode, "not a method of an instance"),
        (type("Made", (), {"__module__": "nowhere"}), "not defined in a file"),
    ]:
        with pytest.raises(actors.SpawnFailed, match=expected):
            capture(target)


def test_capturing_a_class_with_no_file_does_not_change_its_next_capture(project):
    code = "import shipping\nclass Plain: pass\nprint(len({shipping.capture(Plain)[0] for _ in range(2)}))"
    assert project.python("-c", code) == "1"


def test_a_function_with_no_file_takes_its_globals_and_own_modules_along(project):
    project.write({"early.py": "ONE = 1", "late.py": "TWO = 2"})
    code = """
import early, shipping, threading
def helper():
    import late
    return early.ONE + late.TWO + extra
def total():
    return helper()
for extra in 10, 20:
    print(shipping.ship(total))
extra = threading.Lock()
try:
    shipping.ship(total)
except Exception as error:
    print(type(error).__name__, error)
"""
    first, second, refusal = project.python("-c", code).splitlines()
    assert (first, second) == ("13", "23")
    assert refusal.startswith("SpawnFailed total travels with") and "lock" in refusal


@pytest.mark.parametrize(
    ("source", "is_imported"),
    [
        ("\ufeffimport helper", True),
        ("import os as system, \\\n    helper.part", True),
        ("x = 1; from helper import y", True),
        ("if True: import helper", True),
        ("x = 1\rimport helper", True),
        ("# taken: from\nimport helper", True),
        ("from \\\n  helper import y", True),
        ('"""\nimport helper\n"""', False),
        ("from . import helper", False),
    ],
)
def test_imports_are_found_however_they_are_written(project, monkeypatch, source, is_imported):
    project.write({"helper.py": ""})
    monkeypatch.syspath_prepend(project.root)
    (script := project.root / "script.py").write_bytes(source.encode())
    assert ("helper.py" in _sources.collect({"script.py": script}, [])) == is_imported
