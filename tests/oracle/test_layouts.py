"""Each case of `table.py` does as a task, an actor and a replica what it does in the program itself."""

import json
import sys
from pathlib import Path

import pytest
from jupyter_client import KernelManager

from tests.libraries import needs_torch

TABLE = Path(__file__).with_name("table.py").read_text()
DRIVER = Path(__file__).with_name("driver.py").read_text()
IMPORT = "from tests.oracle.table import CASES, configure\n"
WHOLE = TABLE + DRIVER.replace(IMPORT, "")
PACKAGE = {
    "src/shop/__init__.py": "",
    "src/shop/prices.csv": "bolt,3",
    "src/shop/table.py": TABLE,
    "src/shop/cli.py": DRIVER.replace("tests.oracle", "shop"),
}
ARGUMENTS = ("--rate", "5")
# Every other case must return, so that one which fails in the same way everywhere is noticed.
RAISING = {
    "warning_filter_from_import",
    "warning_filter_from_main",
    "database",
    "own_exception",
    "exception_of_a_library",
    "missing_file",
}

pytestmark = pytest.mark.timeout(300)


def as_script(program):
    program.write({"app.py": WHOLE, "plugin.py": "NAME = 'plugin'"})
    shown = program.run("app.py", *ARGUMENTS).stderr.splitlines()
    # Each worker's bar is shown a few times, and not once for each of its hundred steps.
    bars = [line for line in shown if line.startswith("[") and "counting" in line]
    assert sum("100/100" in line for line in bars) >= 4 and len(bars) < 20


def in_src_layout(program):
    program.write(PACKAGE)
    program.environment["PYTHONPATH"] = "src"
    program.run("-m", "shop.cli", *ARGUMENTS)


def installed_editable(program):
    """The files are those that pip writes. Only the client has them on its path."""
    origin = {"url": program.root.as_uri(), "dir_info": {"editable": True}}
    site = program.root / ".venv/site-packages"
    program.write(
        PACKAGE
        | {
            site / "shop-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: shop\nVersion: 1.2\n",
            site / "shop-1.2.dist-info/entry_points.txt": "[shop.steps]\nsquare = shop.table:square\n",
            site / "shop-1.2.dist-info/direct_url.json": json.dumps(origin),
            site / "shop.pth": str(program.root / "src"),
            ".venv/bin/shop": f"""
                import site
                site.addsitedir({str(site)!r})
                from shop.cli import main
                if __name__ == "__main__":
                    main()
            """,
        }
    )
    program.run(".venv/bin/shop", *ARGUMENTS)


def in_notebook(program):
    manager = KernelManager(connection_file=str(program.root / ".kernel.json"), ip="127.0.0.1")
    manager.kernel_spec.argv[0] = sys.executable
    environment = program.environment | {"IPYTHONDIR": str(program.root / ".ipython")}
    manager.start_kernel(cwd=program.root, env=environment)
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        reply = client.execute(WHOLE, reply=True, timeout=240)["content"]
        assert reply["status"] == "ok", "\n".join(reply.get("traceback", ()))
    finally:
        client.stop_channels()
        manager.shutdown_kernel()


def with_torch(program):
    program.write({"app.py": WHOLE})
    program.run("app.py")


@pytest.mark.parametrize(
    ("layout", "run"),
    [
        ("script", as_script),
        ("src", in_src_layout),
        ("editable", installed_editable),
        ("notebook", in_notebook),
        pytest.param("torch", with_torch, marks=needs_torch),
    ],
)
def test_workers_do_what_the_program_does(program, tmp_path, layout, run):
    program.root = tmp_path / layout  # The table reads its layout from this name.
    program.environment["REPORT"] = str(tmp_path / "report.json")
    program.write({"beside.txt": "beside"})
    run(program)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report
    differences = [
        f"{name} as a {way}: {outcome}, but here: {ways['here']}"
        for name, ways in report.items()
        for way, outcome in ways.items()
        if outcome != ways["here"]
    ]
    assert not differences, "\n".join(differences)
    raised = {name: ways["here"] for name, ways in report.items() if ways["here"][0].startswith("raised")}
    assert raised.keys() == RAISING & report.keys(), raised
