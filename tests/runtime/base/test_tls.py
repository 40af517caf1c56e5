"""Which TLS files are used, and what is said when they cannot be. tests/e2e has a cluster under TLS."""

from contextlib import asynccontextmanager
from dataclasses import astuple
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

import actors
import runtime
from actors.wire import open_endpoint
from runtime.base._home import Home
from runtime.base._tls import load_tls
from runtime.cli import _start
from runtime.client import _connect
from runtime.model._daemons import Ready
from tests.certificates import LAST_YEAR, issue


@pytest.fixture
def files(tmp_path):
    return issue(tmp_path)


@pytest.fixture
def start(monkeypatch):
    """Runs `runtime start` here, with daemons that listen nowhere. `start.given` lists their TLS files."""

    @asynccontextmanager
    async def open_forked(roles, home, tls):
        async def configure(spec):
            return ready.url

        ready = Ready("ws://127.0.0.1:1")
        start.given += [tls] * len(roles)
        common = {
            "process": SimpleNamespace(pid=0),
            "configure": configure,
            "ready": ready,
            "restart_spec": None,
        }
        yield [SimpleNamespace(role=role, **common) for role in roles]

    def start(*arguments, **variables):
        return CliRunner().invoke(_start.start, arguments, env=variables, catch_exceptions=False).stderr

    start.given = []
    monkeypatch.setattr(_start, "open_forked", open_forked)
    monkeypatch.setattr(_start.signal, "signal", lambda *_: None)
    return start


@pytest.mark.parametrize("joining", [[], ["--address", "ws://127.0.0.1:1"]], ids=["head", "node"])
def test_listening_beyond_loopback_without_tls_warns(start, files, joining):
    Home.default().ensure_token()
    for host in "0.0.0.0", "::", "10.0.0.5":
        assert f"Warning: listening on {host} without TLS" in start(*joining, "--host", host)
    for host in "127.0.0.2", "::1", "localhost":
        assert start(*joining, "--host", host) == ""
    secure = [each.replace("ws:", "wss:") for each in joining]
    assert start(*secure, "--host", "10.0.0.5", *files.options) == ""
    assert start.given[-1] == runtime.TlsFiles(*astuple(files))


async def test_a_client_warns_too(monkeypatch, caplog):
    async def host_facing(url):
        return "10.0.0.6"

    @asynccontextmanager
    async def open_client(*_, **__):
        yield

    monkeypatch.setattr(_connect, "host_facing", host_facing)
    monkeypatch.setattr(_connect, "open_client", open_client)
    async with runtime.connect("ws://127.0.0.1:1"):
        assert "listening on 10.0.0.6 without TLS" in caplog.text


def test_start_takes_the_files_from_variables(start, files):
    start(RUNTIME_TLS_CA=files.ca, RUNTIME_TLS_CERT=files.cert, RUNTIME_TLS_KEY=files.key)
    assert start.given == [runtime.TlsFiles(*astuple(files))] * 2


def test_start_refuses_before_anything_runs(start, files, tmp_path):
    for arguments, complaint in [
        (files.options[:2], "needs a TLS certificate and key"),
        (files.options[2:], "needs a CA too"),
        (issue(tmp_path, "expired", not_after=LAST_YEAR).options, "certificate has expired"),
        (["--address", "wss://127.0.0.1:1"], "uses TLS; set RUNTIME_TLS_CA"),
        (["--address", "ws://127.0.0.1:1", *files.options], "is plain text"),
    ]:
        with pytest.raises(runtime.ConfigError, match=complaint):
            start(*arguments)
    assert not start.given


def test_a_cluster_does_not_change_to_or_from_tls_unnoticed(start, files):
    home = Home.default()
    home.set_head_url("wss://127.0.0.1:1")
    assert "last ran with TLS" in start()
    home.set_head_url("ws://127.0.0.1:1")
    with home.register("node", beside_head="True"), pytest.raises(Exception, match="still runs without TLS"):
        start(*files.options)


async def test_a_client_with_tls_files_refuses_plain_text(files, monkeypatch):
    monkeypatch.setenv("RUNTIME_TLS_CA", files.ca)
    with pytest.raises(runtime.ConfigError, match="is plain text"):
        async with runtime.connect("ws://127.0.0.1:1"):
            pass


async def test_a_private_cluster_under_tls(files, no_leaks):
    async with runtime.open_cluster(tls=runtime.TlsFiles(*astuple(files))) as cluster:
        assert (await cluster.status()).head.address.startswith("wss://")
        assert cluster.http_url.startswith("https://")


async def test_a_plain_address_for_a_head_under_tls_suggests_the_other_scheme(files):
    async with open_endpoint("token", tls=load_tls(files)) as head:
        with pytest.raises(runtime.NoCluster, match="^something listens.*should begin with wss://"):
            async with runtime.connect(head.address.url.replace("wss:", "ws:"), token="token"):
                pass


def test_checking_names_is_turned_on_by_a_flag_or_a_variable(start, files):
    start(*files.options, "--tls-check-names")
    start(*files.options, RUNTIME_TLS_CHECK_NAMES="true")
    assert set(start.given) == {runtime.TlsFiles(*astuple(files), check_names=True)}
    with pytest.raises(runtime.ConfigError, match="set it to 1 or 0"):
        start(*files.options, RUNTIME_TLS_CHECK_NAMES="please")
    with pytest.raises(runtime.ConfigError, match="needs a CA too"):
        start("--tls-check-names")


async def test_a_cluster_that_checks_names(files, tmp_path, no_leaks):
    unnamed = issue(tmp_path, "unnamed", host="elsewhere.example")
    with pytest.raises(runtime.ConfigError, match="unnamed.pem does not name 127.0.0.1"):
        async with runtime.open_cluster(tls=runtime.TlsFiles(*astuple(unnamed), check_names=True)):
            pass
    async with runtime.open_cluster(tls=runtime.TlsFiles(*astuple(files), check_names=True)) as cluster:
        other_name = (await cluster.status()).head.address.replace("127.0.0.1", "localhost")
        with pytest.raises(actors.RemoteError, match="is for another host"):
            await cluster.run(connect_to, other_name)


async def connect_to(url):
    async with runtime.connect(url):
        pass
