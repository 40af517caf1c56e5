"""`runtime keys`, `runtime store`, `cluster.keys`, and `[store]` in cluster.toml."""

import asyncio
import collections
import dataclasses
import datetime
import decimal
import enum
import json
import sys
from typing import Any

import numpy as np
import pytest
import trio

import actors
import runtime
import runtime.sync
from actors.wire import ValueCodec, as_readable, open_endpoint
from runtime.client.keyed import _keys
from runtime.client.keyed._store import key_store_of
from runtime.model._cluster_file import load_config
from runtime.model.keyed._keys import encode_key
from runtime.model.keyed._records import Failure, Timer
from runtime.store._opening import postgres_database
from runtime.store._schema import KEY_STORE
from tests.clusters import open_rig, rig_in_thread
from tests.e2e.conftest import shell
from tests.manual import examples
from tests.postgres import PASSWORD, free_port
from tests.runtime.cli.conftest import command
from tests.runtime.store.conftest import Owner, post

__all__ = ["command", "shell"]

KEYS = ["\0", "%", "-x", "lo\x1b[31m\n", "lobby", "lo\udc80"]
encode = ValueCodec(Any).encode


@dataclasses.dataclass
class Line:
    text: str
    score: float = 0.5


class Mood(enum.Enum):
    CALM = 1


async def fill():
    async with runtime.connect() as cluster:
        me = await Owner(await key_store_of(cluster._session)).seize_all()
        await me.send(*(me.turn(encode_key(key), state=encode(Line("\x1b[2J"))) for key in KEYS))
        timers = {"idle": Timer(3600, "expire", encode([1]))}
        await me.commit(b"lobby", timers=timers, posts=[post(b"lobby", encode(["hi"]))])
        await me.send(failures=[Failure((await me.poll()).due[0].id, 2, "ValueError: \x1b[31mno", 60)])


async def list_on_asyncio():
    async with runtime.connect() as cluster, cluster.keys("rooms", prefix="lo") as keys:
        return [key async for key in keys]


def test_keys_are_listed_shown_deleted_backed_up_and_restored(store_url, tmp_path, command, monkeypatch):
    monkeypatch.setattr("runtime.cli._store.sleep", lambda _: None)  # There are no replicas to wait for.
    monkeypatch.setattr(_keys, "_PAGE_KEYS", 2)
    monkeypatch.setenv("RUNTIME_HOME", str(tmp_path))
    with rig_in_thread(tmp_path, store=store_url):
        trio.run(fill)
        assert json.loads(command("keys", "rooms", "--json")[1]) == KEYS
        assert command("keys", "rooms", "--prefix", "lo")[1] == "lo\\x1b[31m\\n\nlobby\nlo\\udc80\n"
        assert command("keys", "others", "--json")[:2] == (0, "[]\n")
        assert asyncio.run(list_on_asyncio()) == KEYS[3:]

        shown = command("keys", "rooms", "lobby")[1]
        assert all(each in shown for each in ('"score": 0.5', "expire", "ValueError"))
        assert "\x1b" not in shown
        found = json.loads(command("keys", "rooms", "lobby", "--json")[1])
        [timer], [failing] = found["timers"], found["posts"]
        assert found["state"] == {"text": "\x1b[2J", "score": 0.5}
        assert (timer["name"], failing["arguments"], failing["failures"]) == ("idle", ["hi"], 2)

        assert "6 states and 2 pending messages" in command("store", "backup", tmp_path / "backup")[1]
        assert [command("keys", "rooms", "--remove", failing["id"])[0] for _ in range(2)] == [0, 6]
        assert [command("keys", "rooms", "--delete", "--", "-x")[0] for _ in range(2)] == [0, 6]
        assert command("keys", "rooms", "--delete")[0] == 2
        exec(examples("guides/store.md")[-1].replace("test-", "%"), {})
        with runtime.sync.connect() as cluster:
            cluster.delete_key("rooms", "\0")
            with cluster.keys("rooms") as keys:
                assert list(keys) == KEYS[3:]

        code, _, error = command("store", "restore", tmp_path / "backup")
        assert (code, "--replace" in error) == (3, True)
        code, _, error = command("store", "restore", tmp_path / "backup", "--replace")
        assert (code, "keeps its own deployments" in error) == (0, True)
        assert command("store", "restore", tmp_path / "backup", "--replace", "--keys-only")[::2] == (0, "")
        assert json.loads(command("keys", "rooms", "--json")[1]) == KEYS
        assert ("Postgres at 127.0.0.1" if store_url else "SQLite (pid") in command("status")[1]
        assert store_url or "keys.sqlite at ws://" in command("logs", "store")[1]
        everything = [command(*each)[1] for each in (["status", "--json"], ["tree"], ["events"])]
    files = [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()]
    assert not any(PASSWORD in str(each) for each in everything + files)
    code, _, error = command("store", "backup", tmp_path / "backup")
    assert (code, "--config" in error) == ((3, True) if store_url else (0, False))


def test_a_cluster_moves_from_sqlite_to_postgres(postgres_url, shell, command, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(shell.home))
    monkeypatch.setenv("DATABASE_URL", postgres_url)
    (config := shell.folder / "cluster.toml").write_text('[store]\nurl_env = "DATABASE_URL"\n')
    shell.start()
    trio.run(fill)
    assert "the store (pid" in command("stop")[1]
    assert command("store", "backup", shell.folder / "backup")[0] == 0
    assert command("store", "restore", shell.folder / "backup", "--config", config)[0] == 0

    started = shell.runtime("start", "--port", "0", "--http-port", "0", "--config", config)
    started.succeeds()
    assert "keys.sqlite, and this start would use Postgres" in started.errors
    assert json.loads(command("keys", "rooms", "--json")[1]) == KEYS
    assert command("stop")[0] == 0


def test_a_start_fails_without_its_server(shell):
    url = f"postgresql://me:{PASSWORD}@127.0.0.1:{free_port()}/db"
    (shell.folder / "cluster.toml").write_text(f'[store]\nurl = "{url}"\n')
    error = shell.runtime("start", "--port", "0", "--http-port", "0", "--config", "cluster.toml").fails()
    assert "Cannot use Postgres at 127.0.0.1" in error
    assert "refused" in error
    assert PASSWORD not in error + (shell.home / "logs/head.log").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[store]", "needs either"),
        ('[store]\nurl = "{url}"\nurl_env = "A"', "not both"),
        ('[store]\nurl_env = "NO_SUCH_VARIABLE"', "NO_SUCH_VARIABLE, which is not set"),
        ('[store]\nurl_env = "{url}"', "not the name of a variable"),
        ('[store]\nuri = "{url}"', "did you mean url"),
        ('[store]\nurl = ["{url}"]', "write it in quotes"),
        ("[store]\nurl = {url}", "not valid TOML"),
        ('[store]\nurl = "x{url}"', "not a Postgres URL"),
        ('[store]\nurl = "postgresql://me:a@{password}@127.0.0.1/db"', "%40"),
        ('[store]\nurl = "postgresql://me:{password}/a@127.0.0.1/db"', "%2F"),
        ('[store]\nurl = "postgresql://me:{password}%zz@127.0.0.1/db"', "%25"),
        ('url = "{url}"', r"under a \[store\] line"),
        ('store = "{url}"', "must be a table"),
        ('[store]\nurl = "{url}"', r"trio-actors\[postgres\]"),
    ],
)
def test_a_mistake_in_the_table_is_explained_without_the_password(text, message, tmp_path, monkeypatch):
    url = f"postgresql://me:{PASSWORD}@127.0.0.1/db"
    (tmp_path / "cluster.toml").write_text(text.format(url=url, password=PASSWORD))
    if "trio-actors" in message:
        monkeypatch.setitem(sys.modules, "runtime.store._postgres", None)
    with pytest.raises(runtime.ConfigError, match=message) as caught:
        postgres_database(load_config(tmp_path / "cluster.toml").store, KEY_STORE)
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([Line("a")] * 16, [{"text": "a", "score": 0.5}] * 16),
        ({1: (Mood.CALM, {b"x"})}, {"1": ["CALM", ["b'x'"]]}),
        (np.zeros((2, 3)), "<array of <f8, with the shape [2, 3]>"),
        ({1: 2, "1": 3}, [[1, 2], ["1", 3]]),
        (collections.defaultdict(int, a=2**70), {"a": 2**70}),
        (collections.deque([float("nan"), decimal.Decimal("1.10")], 5), ["nan", "1.10"]),
        (datetime.datetime(2030, 1, 2, tzinfo=datetime.UTC), "2030-01-02 00:00:00+00:00"),
    ],
)
def test_a_value_is_shown_without_its_classes(value, shown):
    assert as_readable(data := encode(value)) == shown
    assert "cannot be read" in as_readable(data[:-1])


async def test_a_ref_is_shown_by_its_label():
    async with open_endpoint("token") as endpoint, actors.open_supervisor() as supervisor:
        ref = await supervisor.spawn(actors.Actor, name="x")
        assert as_readable(encode([ref], endpoint)) == ["<ref to Actor(x)>"]


class Counter(actors.Actor, keyed=True):
    state: int

    async def add(self) -> int:
        self.state += 1
        return self.state


async def test_replicas_go_on_from_the_backup_as_soon_as_a_restore_returns(shell):
    settings = {"heartbeat_interval": 0.3, "silence_timeout": 1}
    async with open_rig(shell.home, {"CPU": 2}, **settings) as rig, rig.connect() as cluster:
        counter = runtime.with_key(await cluster.deploy(Counter), "a")
        assert await counter.add() == 1
        await trio.to_thread.run_sync(shell.runtime("store", "backup", "file").succeeds)
        assert await counter.add() == 2
        await trio.to_thread.run_sync(shell.runtime("store", "restore", "file", "--replace").succeeds)
        assert await counter.add() == 2
