"""A real cluster under TLS, set up as the manual says."""

import http.client
import json
import secrets
import shutil
import signal
import ssl
import subprocess
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
import trio

import actors
import runtime
from actors.wire import Tls, open_endpoint
from runtime.base._home import Home
from tests.certificates import issue
from tests.e2e.shell import FREE_PORTS, wait_until
from tests.e2e.under_tls import Service
from tests.manual import commands_in, examples, matches

CONFIG = """
[provider]
type = "local"

[node_types.launched]
resources = { launched = 1 }
max = 1
"""

GRPC_CALL = """
import pathlib, sys, grpc
credentials = grpc.ssl_channel_credentials(pathlib.Path(sys.argv[2]).read_bytes())
with grpc.secure_channel(sys.argv[1], credentials, [("grpc.enable_http_proxy", 0)]) as channel:
    print(channel.unary_unary("/test.Service/Shout")(b"\\n\\x05hello", timeout=60)[2:].decode())
"""

JOB = """
import os, trio, runtime
async def main():
    async with runtime.connect() as cluster:
        print(cluster.http_url, os.environ["RUNTIME_TOKEN"])
trio.run(main)
"""


def make_certificates(folder):
    """With the manual's commands, where they can run. Returns the options of `runtime start`."""
    if shutil.which("openssl") and subprocess.getoutput("openssl version").startswith("OpenSSL 3"):
        commands = examples("guides/security.md", "sh")[0]
        subprocess.run(["sh", "-ec", commands], cwd=folder, check=True, capture_output=True)
    else:
        (folder / "tls").mkdir()
        Path(issue(folder / "tls").ca).rename(folder / "tls/ca.pem")
    return "--tls-ca", "tls/ca.pem", "--tls-cert", "tls/node.pem", "--tls-key", "tls/node.key"


def open_https(url, ca):
    assert url.startswith("https://")
    context = ssl.create_default_context(cafile=ca)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return closing(http.client.HTTPSConnection(urlsplit(url).netloc, context=context, timeout=60))


def processes_of(home):
    daemons = [psutil.Process(each.pid) for each in home.running()]
    return {*daemons, *(child for each in daemons for child in each.children(recursive=True))}


async def check_every_listener_refuses(home, ca):
    ports = {
        each.laddr.port
        for process in processes_of(home)
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    }
    refusals = 0
    async with open_endpoint("wrong", tls=Tls(ca)) as secure, open_endpoint(home.read_token()) as plain:
        for port in ports:
            with pytest.raises(actors.ActorUnreachable):
                await plain.identify(f"ws://127.0.0.1:{port}")
            with pytest.raises((actors.Unauthorized, actors.ActorUnreachable)) as raised:
                await secure.identify(f"wss://127.0.0.1:{port}")
            refusals += "different token" in str(raised.value)
    assert refusals >= 6, "the head, two nodes, their ingresses and a replica"


def check_token_is_hidden(home):
    token = home.read_token().encode()
    processes = processes_of(home)
    assert len(processes) >= 6
    for process in processes:
        for part in "cmdline", "environ":
            with suppress(FileNotFoundError, ProcessLookupError):
                assert token not in Path(f"/proc/{process.pid}/{part}").read_bytes(), (part, process)
    holders = [each for each in home.path.rglob("*") if each.is_file() and token in each.read_bytes()]
    assert holders == [home.path / "token.json"]
    assert (holders[0].stat().st_mode & 0o777, home.path.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_cluster_under_tls(shell):
    token, home, ca = secrets.token_hex(), Home(shell.home), str(shell.folder / "tls/ca.pem")
    (shell.folder / "cluster.toml").write_text(CONFIG)
    start = "start", *FREE_PORTS, "--config", "cluster.toml"
    tokens = {"RUNTIME_TOKEN": token, "RUNTIME_PREVIOUS_TOKEN": "an-earlier-token"}
    started = shell.runtime(*start, *make_certificates(shell.folder), **tokens)
    [(_, shown)] = commands_in(*examples("guides/security.md", "console"))
    assert matches(shown.replace("10.0.0.5", "127.0.0.1"), started.succeeds())
    assert token not in started.output + started.errors

    async def use_with_only_the_ca():
        async with runtime.connect(home.head_url(), token=token, tls=runtime.TlsFiles(ca)) as cluster:
            await cluster.deploy(Service, route="/service", grpc=True)
            async with actors.open_supervisor() as supervisor:
                launched = await cluster.spawn(Service, resources={"launched": 1})
                assert await launched.call_back(await supervisor.spawn(Service)) == "back"
            await check_every_listener_refuses(home, ca)
            return cluster.http_url, cluster.grpc_address

    http_url, grpc_address = trio.run(use_with_only_the_ca)
    job = shell.runtime("job", "submit", "--", "python", "-c", JOB)
    assert http_url in job.succeeds()
    assert token not in job.output
    assert "an-earlier-token" not in shell.runtime("job", "submit", "--", "env").succeeds()
    check_token_is_hidden(home)

    # The head keeps TLS without being told again, whether its supervisor or the command starts it.
    for number, outcome in (signal.SIGKILL, "already running"), (signal.SIGTERM, "Started the head"):
        [head] = home.running("head")
        head.signal(number)
        wait_until(lambda head=head: not head.is_running())
        output = shell.runtime(*start).succeeds()
        assert outcome in output and "wss://127.0.0.1:" in output

    renewed = issue(shell.folder, "renewed")
    with open_https(http_url, ca) as connection:
        connection.request("POST", "/service/echo", json.dumps({"text": "hello"}))
        assert json.load(connection.getresponse()) == "hello"
        Path(ca).write_text(Path(ca).read_text() + Path(renewed.ca).read_text())
        shutil.copy(renewed.cert, shell.folder / "tls/node.pem")
        shutil.copy(renewed.key, shell.folder / "tls/node.key")
        with open_https(http_url, renewed.ca) as later:
            later.request("GET", "/-/healthz")
            assert later.getresponse().status == 200
        assert shell.python("-c", GRPC_CALL, grpc_address, renewed.ca).succeeds() == "HELLO\n"
