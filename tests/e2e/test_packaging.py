"""What pip installs is enough to run the main job, with the checkout out of reach."""

import shutil
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.e2e.shell import CHECKOUT, EXAMPLES
from tests.e2e.test_examples import check_main_job

# Every process that starts from the environment notes where its packages are. Workers are forks of one.
WITNESS = (
    "import importlib.util, sys; 'runtime' in ' '.join(sys.orig_argv[1:4]) and "
    "print(sys.orig_argv[3:4], importlib.util.find_spec('runtime').origin, "
    "importlib.util.find_spec('actors').origin, file=open({log!r}, 'a'))\n"
)


def build_wheel(shell):
    shell.python("-m", "build", "--wheel", "--no-isolation", "--outdir", shell.folder, CHECKOUT).succeeds()
    [wheel] = shell.folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"actors/py.typed", "runtime/py.typed"} <= set(archive.namelist())
    return wheel


def git_url(shell):
    if not (CHECKOUT / ".git").exists() or not shutil.which("git"):
        pytest.skip("this needs git, and a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [build_wheel, git_url])
def test_an_installed_copy_runs_the_main_job(shell, embedding_model, source):
    environment, log = shell.folder / "environment", shell.folder / "origins.log"
    venv.create(environment, symlinks=True)
    python = environment / "bin/python"
    [packages] = environment.glob("lib/*/site-packages")
    # This lends the dependencies. It does not lend an editable install, as .pth files do not nest.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = "--quiet", "--no-deps", "--no-build-isolation", "--ignore-installed"
    shell.launch(python, "-m", "pip", "install", *options, source(shell)).succeeds()
    assert "version" in shell.launch(environment / "bin/runtime", "--version", PYTHONPATH="").succeeds()

    (packages / "witness.pth").write_text(WITNESS.format(log=str(log)))
    shutil.copy(EXAMPLES / "embed.py", shell.folder)
    check_main_job(shell.launch(python, "embed.py", PYTHONPATH="").succeeds())

    origins = f"{Path(packages, 'runtime/__init__.py')} {Path(packages, 'actors/__init__.py')}"
    assert set(log.read_text().splitlines()) == {f"['runtime.launch._pair'] {origins}"}
