"""pip is the oracle: from the same file and index, we install what it would, or refuse as it does."""

import hashlib
import json
import os
import shutil
import ssl
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from runtime import Env, EnvSetupFailed
from runtime.client.envs._packing import pack
from runtime.model._env_spec import EnvSpec
from tests.certificates import issue
from tests.runtime.node.envs.packages import copy_as_wheel, make_wheel, open_index

# A project whose build needs nothing from an index.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, shutil
def build_wheel(folder, *_, **__):
    return shutil.copy(glob.glob("*.whl")[0], folder).rpartition("/")[2]
build_editable = build_wheel
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.fixture
def words(index, builder, tmp_path, monkeypatch):
    """Fills the index and the user's folder, and gives what the cases' files refer to."""
    (tmp_path / "mine").mkdir()
    monkeypatch.chdir(tmp_path / "mine")
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    write({"pyproject.toml": PYPROJECT, "backend.py": BACKEND})
    make_wheel(Path(), "mine")
    for version in "1.0", "3.0rc1":
        make_wheel(index.folder, "apple", version)
    wheels = [
        make_wheel(index.folder, "apple", "2.0"),
        make_wheel(index.folder, "pear"),
        make_wheel(index.folder, "tart", requires=["pear"]),
    ]
    for name, compression in ("mine.tgz", "gz"), ("../my project.tar.bz2", "bz2"):
        with tarfile.open(name, f"w:{compression}") as archive:
            archive.add(".", "mine-1.0")
    digests = {each.name.partition("-")[0]: hashlib.sha256(each.read_bytes()).hexdigest() for each in wheels}
    return {"url": index.url, **{name: f"--hash=sha256:{digest}" for name, digest in digests.items()}}


def by_pip(*arguments):
    """The packages that pip would install, or None if it refuses."""
    options = (
        "--dry-run",
        "--quiet",
        "--report=-",
        "--no-cache-dir",
        "--disable-pip-version-check",
        "--retries=0",
    )
    done = subprocess.run([sys.executable, "-m", "pip", "install", *options, *arguments], capture_output=True)
    if done.returncode:
        return None
    found = [each["metadata"] for each in json.loads(done.stdout)["install"]]
    return {f"{each['name']}-{each['version']}" for each in found}


async def by_us(builder, *entries):
    await builder.build(*entries)
    return {each.stem for each in builder.venv.glob("lib/*/*/*.dist-info")}


INSTALLED = {
    "hashed": ("tart==1.0 \\\n  {tart}\npear==1.0 {pear}", {}),
    "hashes made optional": ("--no-require-hashes\napple==2.0 {apple}\npear", {}),
    "an archive": ("mine.tgz", {}),
    "another compression": ("../my project.tar.bz2", {}),
    "a path from the current folder": ("-e .", {}),
    "options on one line": ('--index "{url}" --trusted-host 127.0.0.1 --pre --prefer-binary\napple', {}),
    "the last index": ("-i {url}/absent\n-i {url}\npear", {}),
    "requirements in constraints": ("-c limits.txt\napple", {}),
    "pip's settings": ("apple\npear", {"PIP_PRE": "1"}),
    "pip's constraints": ("apple", {"PIP_CONSTRAINT": "reqs/older.txt"}),
}


@pytest.mark.parametrize("case", INSTALLED)
async def test_we_install_what_pip_does(builder, words, monkeypatch, case):
    text, variables = INSTALLED[case]
    write({"reqs/all.txt": text.format(**words), "reqs/older.txt": "apple<2", "reqs/more.txt": "pear"})
    write({"reqs/limits.txt": "apple<2\n-r more.txt"})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert await by_us(builder, "reqs/all.txt") == by_pip("-r", "reqs/all.txt") != set()


async def test_the_highest_version_of_several_indexes_wins(builder, words, tmp_path):
    with open_index(tmp_path / "extra") as extra:
        make_wheel(extra.folder, "apple", "1.5")
        write({"all.txt": f"--extra-index-url {extra.url}\napple"})
        assert await by_us(builder, "all.txt") == by_pip("-r", "all.txt") == {"apple-2.0"}


REFUSED = {
    "partly hashed": ("apple==2.0 {apple}\npear==1.0", "all.txt, line 3: .*hash"),
    "a dependency with no hash": ("tart==1.0 {tart}", "hash.*pear"),
    "hashes required": ("--require-hashes\npear==1.0", "all.txt, line 3: .*hash"),
    "a wrong hash": ("apple==2.0 \\\n {pear}", "all.txt, line 2: .*Hash mismatch"),
    "a missing package": ("pear\n-r base.txt", "base.txt, line 1: .*absent"),
    "a conflict": ("apple==2.0\npear\n-c older.txt", "all.txt, line 2; .*older.txt, line 1: "),
    "an unknown option": ("--no-deps\npear", "all.txt, line 2: --no-deps is not an option"),
    "an unknown option of a requirement": ("pear\napple --fresh", "all.txt, line 3: "),
    "a folder that is no project": ("./reqs", "all.txt, line 2: .*reqs is not a project"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_we_refuse_what_pip_does_and_cite_the_line(builder, words, case):
    text, expected = REFUSED[case]
    write({"reqs/all.txt": "# mine\n" + text.format(**words)})
    write({"reqs/base.txt": "absent", "reqs/older.txt": "apple<2"})
    assert by_pip("-r", "reqs/all.txt") is None
    with pytest.raises(EnvSetupFailed, match=expected) as caught:
        await builder.build("reqs/all.txt")
    assert "flattened" not in str(caught.value)


@pytest.mark.parametrize("name", ["pylock.toml", "pylock.dev.toml", "Pipfile", "uv.lock", "reqs", "a.json"])
@pytest.mark.parametrize("form", ["{}", "./{}", "all.txt"])
def test_an_existing_file_is_never_a_package_name(tmp_path, monkeypatch, name, form):
    monkeypatch.chdir(tmp_path)
    write({name: "[packages]", "all.txt": name})
    with pytest.raises(EnvSetupFailed, match=f"{name} is .*requirements file"):
        pack(Env(pip=form.format(name)), EnvSpec())


def test_a_package_may_look_like_a_file_or_share_a_name_with_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"black": "", "emoji/__init__.py": ""})
    names = "ruamel.yaml", "discord.py", "black>=0", "emoji"
    assert pack(Env(pip=names), EnvSpec())[0].packages.requirements == names


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "UNRELATED"])
async def test_an_index_with_its_own_authority(builder, tmp_path, monkeypatch, variable):
    files, context = issue(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.cert, files.key)
    monkeypatch.setenv("SSL_CERT_FILE", issue(tmp_path, "system").ca)
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv(variable, files.ca)
    with open_index(tmp_path / "index", context) as index:
        make_wheel(index.folder, "pear")
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        if variable == "UNRELATED":
            assert by_pip("pear") is None
            with pytest.raises(EnvSetupFailed, match="certificate"):
                await builder.build("pear")
        else:
            assert await by_us(builder, "pear") == by_pip("pear") == {"pear-1.0"}


SCM_PROJECT = """
[build-system]
requires = ["setuptools", "setuptools-scm"]
build-backend = "setuptools.build_meta"
[project]
name = "tagged"
dynamic = ["version"]
[tool.setuptools_scm]
root = ".."
"""


@pytest.mark.skipif(not shutil.which("git") and not os.environ.get("CI"), reason="needs git")
async def test_a_project_that_takes_its_version_from_git(index, builder, words):
    needed = "setuptools", "setuptools-scm", "vcs-versioning", "packaging", "typing-extensions"
    for name in needed:
        copy_as_wheel(index.folder, name)
    write({"lib/pyproject.toml": SCM_PROJECT, "lib/tagged/__init__.py": "", "lib/tagged/data.csv": "1,2"})
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid"
    for command in "init -q", "add lib", "commit -qm one", "tag v1.2", "commit -qm two --allow-empty":
        subprocess.run([*git, *command.split()], check=True)
    [installed] = await by_us(builder, "./lib")
    assert {installed} == by_pip("--no-build-isolation", "./lib") and installed.startswith(
        "tagged-1.3.dev1+g"
    )
    assert builder.python("import pkgutil; print(pkgutil.get_data('tagged', 'data.csv'))") == "b'1,2'"
    # Otherwise every run of the script would cause a new build.
    assert pack(Env(pip="./lib"), EnvSpec())[0] == builder.spec
    write({"lib/pyproject.toml": SCM_PROJECT + "not TOML"})
    with pytest.raises(EnvSetupFailed, match="takes its version from Git"):
        pack(Env(pip="./lib"), EnvSpec())
