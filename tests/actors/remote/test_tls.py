"""Links under TLS, on real loopback sockets."""

import pickle
import ssl
from contextlib import asynccontextmanager
from dataclasses import astuple, replace
from pathlib import Path

import pytest
import trio
import trustme
from cryptography.hazmat.primitives import serialization

import actors
from actors.basics import TlsError
from actors.testing import check_leaks
from actors.wire import ActorHost, Address, Service, Tls, open_endpoint, parse_url, use_actor_host
from tests.actors.calls.cast import Subject
from tests.actors.remote.test_sockets import TOKEN, Relay, open_listener, read_until_dropped
from tests.certificates import LAST_YEAR, issue

CA = trustme.CA()


@pytest.fixture
def files(tmp_path):
    return issue(tmp_path, ca=CA, host="a-name-that-nobody-dials.example")


@pytest.fixture
def tls(files):
    return Tls(*astuple(files))


@asynccontextmanager
async def open_server(probe, tls):
    async def serve(task_status):
        with use_actor_host(ActorHost()):
            async with open_endpoint(TOKEN, tls=tls) as endpoint, actors.open_supervisor() as supervisor:
                endpoint.publish("subject", await supervisor.spawn(Subject, probe))
                task_status.started(endpoint)
                await trio.sleep_forever()

    async with check_leaks(), actors.open_background() as nursery:
        yield await nursery.start(serve)


async def identify(url, tls, token=TOKEN):
    async with open_endpoint(token, tls=tls) as client:
        return await client.identify(url)


async def test_calls_cross_and_nothing_can_be_read_on_the_way(probe, tls, monkeypatch):
    monkeypatch.setattr("actors._transport.framing._new_mask", bytes)  # Or the mask alone would hide it.
    async with open_server(probe, tls) as server, open_endpoint(TOKEN, tls=tls) as client:
        assert server.address.url.startswith("wss://127.0.0.1:")
        relay = Relay(server.address.url)
        async with open_listener(relay) as url:
            subject = client.service(Subject, Service(Address(url.replace("ws:", "wss:")), "subject"))
            assert await subject.echo(secret := b"a secret" * 100_000) == secret
    assert len(relay.seen) > 2 * len(secret)
    assert b"a secret" not in relay.seen


async def test_process_with_only_the_ca_dials_and_is_dialled(probe, files, tls):
    async with open_server(probe, tls) as node, open_server(probe, Tls(files.ca)) as client:
        assert await client.service(Subject, Service(node.address, "subject")).add() == 1
        assert await identify(client.address.url, tls) == client.address
        bare = client.address.url.rpartition("/")[0]
        with pytest.raises(actors.Unauthorized, match="does not pass the CA"):
            await identify(bare, tls)
        with pytest.raises(actors.Unauthorized, match="another certificate"):
            await identify(f"{bare}/{'0' * 64}", tls)


async def test_certificate_from_another_ca_and_wrong_token_are_refused(probe, tls, tmp_path):
    async with open_server(probe, tls) as server:
        with pytest.raises(actors.Unauthorized, match="does not pass the CA in .*other-ca.pem"):
            await identify(server.address.url, Tls(*astuple(issue(tmp_path, "other"))))
        with pytest.raises(actors.Unauthorized, match="different token"):
            await identify(server.address.url, tls, "another token")


async def test_relay_with_another_certificate_from_the_same_ca_is_refused(probe, tls, tmp_path):
    other = Tls(*astuple(issue(tmp_path, "other", ca=CA)))

    async def relay(stream):
        near, _ = await other.accept(stream)
        url = server.address.url
        far, _ = await other.dial(await trio.open_tcp_stream(*parse_url(url)), url)
        async with far, trio.open_nursery() as nursery:
            for ends in ((near, far), (far, near)):
                nursery.start_soon(Relay(url)._pump, *ends, nursery.cancel_scope)

    async with open_server(probe, tls) as server, open_listener(relay) as url:
        with pytest.raises(actors.Unauthorized):
            await identify(url.replace("ws:", "wss:"), tls)


async def test_neither_end_falls_back_to_plain_text(probe, tls):
    async with open_server(probe, tls) as secure, open_server(probe, None) as plain:
        with pytest.raises(actors.Unauthorized, match="is plain text"):
            await identify(plain.address.url, tls)
        with pytest.raises(actors.ActorUnreachable, match="did not answer in TLS"):
            await identify(plain.address.url.replace("ws:", "wss:"), tls)
        with pytest.raises(actors.Unauthorized, match="no CA file"):
            await identify(secure.address.url, None)
        with pytest.raises(actors.ActorUnreachable, match="expects TLS"):
            await identify(secure.address.url.replace("wss:", "ws:"), None)


async def test_silent_client_is_dropped_within_the_tls_handshake(probe, tls):
    async with open_server(probe, tls) as server:
        server.limits = replace(server.limits, handshake_timeout=0.05)
        async with await server.network.connect(server.address.url) as stream:
            assert await read_until_dropped(stream) == b""


async def test_renewed_files_are_used_and_half_renewed_ones_are_not(probe, files, tls, tmp_path, caplog):
    before, renewed = Tls(files.ca), issue(tmp_path, "renewed")
    async with open_server(probe, tls) as server:
        Path(files.key).unlink()
        await identify(server.address.url, before)
        assert "keeping the TLS files" in caplog.text
        for new, old in zip(astuple(renewed), astuple(files), strict=True):
            Path(old).write_bytes(Path(new).read_bytes())
        await identify(server.address.url, Tls(renewed.ca))


def test_ca_need_not_be_a_root(tmp_path):
    tls = Tls(*astuple(issue(tmp_path, ca=CA.create_child_ca())))
    assert isinstance(tls.server_context(), ssl.SSLContext)


def test_files_that_cannot_be_used_give_one_line(files, tmp_path):
    ca, cert, key = astuple(files)
    other, absent = issue(tmp_path, "other"), str(tmp_path / "absent")
    expired = issue(tmp_path, "expired", not_after=LAST_YEAR)
    early = issue(tmp_path, "early", not_before=LAST_YEAR.replace(year=LAST_YEAR.year + 4))
    (empty := tmp_path / "empty").touch()
    (binary := tmp_path / "binary").write_bytes(bytes(range(256)))
    (locked := tmp_path / "locked").write_bytes(
        serialization.load_pem_private_key(Path(key).read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    for given, complaint in {
        (absent, cert, key): "cannot read the TLS CA file .*absent: No such file",
        (ca, absent, key): "cannot read the TLS certificate file",
        (ca, cert, str(tmp_path)): "cannot read the TLS key file .* Is a directory",
        (str(empty), cert, key): "CA file .* holds no certificate",
        (str(binary), None, None): "CA file .* holds no certificate",
        (ca, key, cert): "certificate file .* holds no certificate",
        (ca, cert, cert): "holds no private key",
        (ca, cert, other.key): "is not the key of the certificate",
        (ca, cert, str(locked)): "needs a passphrase",
        (ca, cert, None): "give both or neither",
        (other.ca, cert, key): "does not pass the CA in .*other-ca.pem",
        astuple(expired): "certificate has expired",
        astuple(early): "not yet valid",
    }.items():
        with pytest.raises(TlsError, match=complaint) as caught:
            Tls(*given)
        assert "\n" not in str(caught.value)


async def test_names_are_checked_if_asked_for(probe, files, tls, tmp_path):
    strict = pickle.loads(pickle.dumps(Tls(files.ca, check_names=True)))
    async with open_server(probe, tls) as unnamed:
        with pytest.raises(actors.Unauthorized, match="is for another host.*127.0.0.1"):
            await identify(unnamed.address.url, strict)
    named = Tls(*astuple(issue(tmp_path, "named", ca=CA)), check_names=True)
    async with open_server(probe, named) as node, open_server(probe, strict) as client:
        assert await identify(node.address.url, strict) == node.address
        assert await identify(client.address.url, named) == client.address
        with pytest.raises(actors.Unauthorized, match="is for another host.*localhost"):
            await identify(node.address.url.replace("127.0.0.1", "localhost"), strict)
