"""Builds by the real uv, with no cluster."""

import importlib.metadata
import shutil

import pytest

import actors
from runtime import EnvSetupFailed
from tests.runtime.node.envs.packages import PASSWORD, make_wheel


async def test_a_layer_over_the_nodes_packages_needs_no_index(builder, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_OFFLINE", "1")
    source = "def main(): print('from a command')"
    wheel = make_wheel(tmp_path, "tool", source=source, requires=["extra; extra == 'more'"], command="tool")
    make_wheel(tmp_path / "links", "extra")
    # The node has a real one, which the framework does not need.
    mine = make_wheel(tmp_path, "iniconfig", "99", "WHOSE = 'mine'")
    await builder.build(f"{wheel}[more]", mine, f"-f {tmp_path}/links", "--no-index", "pytest", "trio-actors")
    code = (
        "import runtime, extra, iniconfig, importlib.metadata as m; print(iniconfig.WHOSE, m.version('trio'))"
    )
    assert builder.python(code) == f"mine {importlib.metadata.version('trio')}"
    assert builder.run(builder.venv / "bin/tool") == "from a command"
    installed = {each.name.partition("-")[0] for each in builder.venv.glob("lib/*/*/*.dist-info")}
    assert installed == {"tool", "extra", "iniconfig"}
    assert importlib.metadata.version("iniconfig") != "99"


async def test_a_pin_of_an_earlier_release_gets_the_nodes_and_a_later_one_fails(builder):
    await builder.build("--no-index", "trio_actors[testing] == 0.1.0 ; python_version > '3'")
    assert builder.python("import actors; print(actors.__file__)") == actors.__file__
    shutil.rmtree(builder.folder / "draft")
    with pytest.raises(EnvSetupFailed, match="trio-actors"):
        await builder.build("--no-index", "trio-actors>=99")


async def test_a_pin_that_the_framework_cannot_run_with(builder, tmp_path):
    with pytest.raises(EnvSetupFailed, match=r"(?s)must also suit trio-actors.*msgpack>=1"):
        await builder.build("--no-index", make_wheel(tmp_path, "msgpack", "0.1"))


@pytest.mark.parametrize("place", ["pip.conf", "PIP_INDEX_URL", "UV_DEFAULT_INDEX"])
async def test_the_users_index_is_used(index, builder, tmp_path, monkeypatch, place):
    make_wheel(index.folder, "private", source="print('private')")
    if place == "pip.conf":
        (tmp_path / place).write_text(f"[global]\nindex-url = {index.url}\nextra-index-url =\nfind-links =")
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / place))
    else:
        monkeypatch.setenv(place, index.url)
    await builder.build("private")
    assert builder.python("import private") == "private"
    assert PASSWORD not in str(builder.lines)


async def test_an_error_shows_no_credentials(index, builder, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-token-in-the-path")
    with pytest.raises(EnvSetupFailed, match="absent") as caught:
        await builder.build("--no-index", f"absent @ {index.url}/${{TOKEN}}/absent.tar.gz?key=a-signed-key")
    shown = f"{caught.value} {builder.lines}"
    assert PASSWORD not in shown and "a-signed-key" not in shown and "a-token" not in shown
