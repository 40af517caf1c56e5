import pytest

import actors
from runtime.client.code._guard import check_not_loading_script
from runtime.client.code._load import load
from runtime.model._bundle import CodePath

GUARD = 'under `if __name__ == "__main__":`'


@pytest.mark.parametrize("script", ["app.py", "my-app.v2", "this.py"])
def test_a_script_ships_with_its_modules_and_again_from_the_worker(project, script):
    project.write(
        {
            script: """
                import sys
                from shipping import ship
                def inner():
                    import helper
                    return helper.WORD, __name__, sys.modules["__main__"].inner is inner
                def outer():
                    return ship(inner)
                if __name__ == "__main__":
                    print(ship(outer))
            """,
            "helper.py": "WORD = 'hello'",
        }
    )
    assert project.python(script) == "('hello', '__main__', True)"


def test_a_module_run_with_dash_m_keeps_its_relative_imports_and_data(project):
    project.write(
        {
            "pkg/__init__.py": "",
            "pkg/words.py": "from pathlib import Path\nWORD = Path(__file__).with_name('a.txt').read_text()",
            "pkg/a.txt": "hello",
            "pkg/sub/app.py": """
                from shipping import ship
                from ..words import WORD
                def inner():
                    return WORD
                def outer():
                    return ship(inner)
                if __name__ == "__main__":
                    print(ship(outer))
            """,
        }
    )
    assert project.python("-W", "error", "-m", "pkg.sub.app") == "hello"


def test_the_classes_of_arguments_are_imported_too(project):
    project.write(
        {
            "app.py": """
                import library
                from shipping import ship
                class Config: ...
                if __name__ == "__main__":
                    from shapes import Square
                    print(ship(library.look, also=[Config, Square, int]))
            """,
            "library.py": """
                import sys
                def look():
                    return hasattr(sys.modules["__main__"], "Config"), "shapes" in sys.modules
            """,
            "shapes.py": "class Square: ...",
        }
    )
    assert project.python("app.py") == "(True, True)"


def test_an_unguarded_script_is_told_about_the_guard(project):
    project.write(
        {
            "app.py": """
                import trio
                from shipping import ship
                class App: ...
                async def main():
                    print(ship(App))
                trio.run(main)
            """
        }
    )
    output = project.python("app.py")
    assert output.startswith("SpawnFailed: app.py starts its program")
    assert GUARD in output


@pytest.mark.parametrize(
    "start",
    [
        "trio.run(main)",
        "try: trio.run(main)\nexcept Exception: pass",
        "try: trio.run(main)\nexcept Exception: raise SystemExit(1)",
    ],
)
@pytest.mark.parametrize("path", [CodePath("__main__", "main", "x", "app.py"), CodePath("app", "main", "x")])
def test_the_explanation_survives_groups_and_handlers(project, start, path):
    connect = """
import trio
from runtime.client.code._guard import check_not_loading_script
async def main():
    async with trio.open_nursery():
        check_not_loading_script()
"""
    project.write({"app.py": connect + start})
    with pytest.raises(actors.SpawnFailed, match=GUARD):
        load(path, project.root)
    assert check_not_loading_script() is None


def test_import_errors_propagate_and_a_script_runs_once(project):
    path = CodePath("__main__", "App.Inner", "x", "app.py")
    project.write({"app.py": "import not_installed"})
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        load(path, project.root)
    project.write({"app.py": "class App:\n    class Inner: ..."})
    assert load(path, project.root) is load(path, project.root)
    with pytest.raises(actors.SpawnFailed, match=f"Hidden is not in __main__.*not {GUARD}"):
        load(CodePath("__main__", "Hidden", "x", "app.py"), project.root)


def test_installed_code_loads_with_no_folder():
    assert load(CodePath("builtins", "dict", None), None) is dict
    with pytest.raises(ValueError, match="needs the folder"):
        load(CodePath("app", "App", "digest"), None)


def test_a_script_is_compiled_once_for_its_workers_and_again_if_that_copy_is_damaged(project):
    script = """
        import os, pathlib
        from shipping import ship
        def inner():
            return __name__
        if __name__ == "__main__":
            print(ship(inner))
            [kept] = pathlib.Path(os.environ["CACHE"]).glob("*/__pycache__/*.script")
            first = kept.stat().st_ino
            print(ship(inner), kept.stat().st_ino == first)
            kept.write_bytes(kept.read_bytes()[:50])
            print(ship(inner))
    """
    project.write({"app.py": script})
    assert project.python("app.py").split() == ["__main__", "__main__", "True", "__main__"]


def test_studying_a_script_ahead_does_not_hide_a_later_edit(project):
    script = """
        import os, pathlib, actors
        from runtime.client.code._capture import study_script
        from shipping import ship
        class Some(actors.Actor): ...
        def inner():
            import helper
            return helper.WORD
        if __name__ == "__main__":
            study_script(pathlib.Path(os.environ["CACHE"]))
            pathlib.Path("helper.py").write_text("from other import WORD")
            print(ship(inner))
    """
    project.write({"app.py": script, "helper.py": "WORD = 'old'", "other.py": "WORD = 'new'"})
    assert project.python("app.py") == "new"
