"""Reading folders and requirements as people keep them."""

import os

import pytest

from runtime import Env, EnvSetupFailed
from runtime.base._pip_settings import plan_installation
from runtime.client.envs import _packing
from runtime.model._bundle import unpack
from runtime.model._env_spec import EnvSpec


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    monkeypatch.chdir(tmp_path)
    return write


def pack(**options):
    return _packing.pack(Env(**options), EnvSpec())


def test_a_working_dir_is_what_git_would_keep(write, tmp_path):
    kept = ["app/.gitignore", "app/.hidden", "app/data/keep.log", "app/données é.txt", "app/run.sh"]
    skipped = [
        "app/a.log",
        "app/out/x",
        "app/.git/HEAD",
        "app/any/pyvenv.cfg",
        "app/home/head.sqlite",
        "app/__pycache__/a.pyc",
    ]
    write(dict.fromkeys([*kept, *skipped, "app/data/out/x"], ""))
    write(
        {
            "app/.gitignore": "\ufeff*.log\r\n!\r\n/out/\r\n",
            "app/data/.gitignore": "!keep.log\n.gitignore\nout",
        }
    )
    (tmp_path / "app/run.sh").chmod(0o755)
    (tmp_path / "app/loop").symlink_to(tmp_path)
    (tmp_path / "app/dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "app/pipe")
    _, [bundle] = pack(working_dir="app")
    copy = unpack(bundle, tmp_path / "cache")
    assert sorted(f"app/{each.relative_to(copy)}" for each in copy.rglob("*") if each.is_file()) == kept
    assert os.stat(copy / "run.sh").st_mode & 0o100 and not os.stat(copy / ".hidden").st_mode & 0o100


def test_the_repositorys_rules_apply_unless_they_ignore_the_folder_itself(write):
    write({".git/HEAD": "", ".gitignore": ".env\nbuild/", "app/.env": "", "app/a.py": "", "build/b.py": ""})
    assert list(pack(working_dir="app")[1][0].files) == ["a.py"]
    assert list(pack(working_dir="build")[1][0].files) == ["b.py"]


def test_a_folder_goes_by_its_content(write):
    write({"one/a.py": "1", "two/a.py": "1", "three/a.py": "2"})
    one, two, three = (pack(working_dir=name)[0] for name in ("one", "two", "three"))
    assert one == two != three


def test_too_much_is_refused_with_the_largest_files(write, monkeypatch):
    monkeypatch.setattr(_packing, "MAX_PACKED_BYTES", _packing.MIB)
    write({"a.csv": "x" * 600_000, "deep/b.bin": "x" * 700_000})
    with pytest.raises(EnvSetupFailed, match=r"limit of 1 MiB.*deep/b.bin \(0.7 MiB\), .*a.csv"):
        pack(working_dir=".")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"working_dir": "absent"}, "absent, which does not exist"),
        ({"working_dir": "a.txt"}, "must be a folder"),
        ({"py_modules": ["a.txt"]}, "`import` could not find"),
        ({"py_modules": ["x/m.py", "y/m"]}, "two modules named m"),
        ({"pip": "absent.txt"}, "there is no absent.txt"),
        ({"pip": "requirements.lock"}, "there is no requirements.lock"),
        ({"pip": "pyproject.toml"}, "name a project's folder"),
        ({"pip": "absent.tgz"}, "there is no absent.tgz"),
        ({"pip": "a.tar"}, "a.tar, which is damaged"),
        ({"pip": ["absent.whl"]}, "there is no absent.whl"),
        ({"pip": "a.txt"}, "a.txt, line 2: 'emoji=2' is not a requirement"),
        ({"pip": ["emoji numpy"]}, "one to an entry"),
        ({"pip": ["-r x"]}, "Cannot read .*x"),
    ],
)
def test_bad_input(write, options, expected):
    write({"a.txt": "# mine\nemoji=2", "a.tar": "text", "x/m.py": "", "y/m/__init__.py": ""})
    with pytest.raises(EnvSetupFailed, match=expected):
        pack(**options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_requirements_files_as_people_write_them(write, monkeypatch, encoding):
    monkeypatch.setenv("HOST", "example.invalid")
    text = """\
# café
  a[x,y] >= 1 ; python_version > "3"  # why

-r "more reqs/base.txt"
--constraint=limits.txt
--extra-index-url https://${HOST}/${ONLY_ON_THE_NODE}
b==2 \\
    --hash=sha256:00
git+https://example.invalid/c.git#egg=c
"""
    write(
        {
            "all.txt": text.replace("\n", "\r\n").encode(encoding),
            "more reqs/base.txt": "-r ../all.txt\n.\\d-1-py3-none-any.whl[z]; os_name == 'posix'\n-e ../mine",
            "more reqs/d-1-py3-none-any.whl": "wheel",
            "mine/pyproject.toml": "",
            "limits.txt": "a<9",
        }
    )
    spec, [bundle] = pack(pip="all.txt")
    assert [line.split() for line in spec.packages.requirements] == [
        line.split()
        for line in (
            'a[x,y] >= 1 ; python_version > "3"',
            "./0/d-1-py3-none-any.whl[z] ; os_name == 'posix'",
            "./1/project",
            "--extra-index-url https://example.invalid/${ONLY_ON_THE_NODE}",
            "b==2 --hash=sha256:00",
            "git+https://example.invalid/c.git#egg=c",
        )
    ]
    assert spec.packages.constraints == ("a<9",)
    assert bundle.files == {"0/d-1-py3-none-any.whl": b"wheel", "1/project/pyproject.toml": b""}


def test_a_reload_follows_requirements_to_the_file_that_needs_mending(write, tmp_path):
    write(
        {"app/all.txt": "./a.whl\n-r base.txt", "app/a.whl": "", "app/base.txt": "emoji=2", "app/a.log": ""}
    )
    found = _packing.source_files(Env(pip="all.txt", working_dir="app"))
    assert sorted(found) == [tmp_path / "app" / name for name in ("a.whl", "all.txt", "base.txt")]


def test_pips_settings_rank_as_they_do_in_pip(write, tmp_path):
    settings = "[global]\nindex-url = http://a\nfind-links =\n  here\n  gone\n[install]\nindex_url = http://b"
    write({"pip.conf": settings + "\ntrusted-host = b\nextra-index-url =", "here/x": ""})
    node = {"PIP_CONFIG_FILE": "pip.conf", "XDG_CONFIG_DIRS": str(tmp_path)}

    def plan(requirements=(), **chosen):
        return plan_installation(requirements, node, chosen, tmp_path)

    assert plan().lines == ["--index-url http://b", f"--find-links {(tmp_path / 'here').as_uri()}"]
    assert plan(["--trusted-host c"]).variables["UV_INSECURE_HOST"] == "b c"
    assert plan(PIP_INDEX_URL="http://c").lines[0] == "--index-url http://c"
    assert plan(["-i http://d"], PIP_FIND_LINKS="gone").lines == ["-i http://d"]
    write({"pip.conf": "index-url = http://me:hunter2@a"})
    with pytest.raises(EnvSetupFailed, match="pip.conf on .* is not valid") as caught:
        plan()
    assert "hunter2" not in str(caught.value)
