"""Backups of the head's store, between the two databases."""

import json
from pathlib import Path

import pytest

import actors
import runtime
from runtime.base._home import Home
from runtime.model._store_url import PostgresUrl
from runtime.store import _head_backup, _lease
from runtime.store._backup import back_up, bring_head_to_postgres, restore
from runtime.store._head_schema import HEAD_STORE
from runtime.store._opening import open_database
from tests.runtime.head.storage.stores import (
    SECRET,
    change,
    fill,
    read_everything,
    run_sql,
    spawn_store,
    take_over,
    transact,
)

PINNED = Path(__file__).with_name("version_2.backup")
KEYS_ONLY = Path(__file__).parents[2] / "store/version_1/backup"


class Side:
    """The stores of one cluster."""

    def __init__(self, folder, url=None, token="token"):
        self.home = Home(folder)
        self.home.ensure_token(token)
        self.keys = PostgresUrl(url) if url else self.home.key_store
        self.head = PostgresUrl(url) if url else self.home.store

    async def open(self, supervisor):
        return await spawn_store(supervisor, self.head, take_over(self.head))

    async def fill(self, supervisor):
        await fill(store := await self.open(supervisor))
        change(self.head, "UPDATE head_state SET floor = 1")
        change(self.head, "INSERT INTO head_events VALUES (7, ?)", b"event")
        await store.put_requests([], {"m": {0: b"totals"}}, 1, b"reports")
        return store

    def rows(self):
        kinds = _head_backup.QUERIES.keys() - {_head_backup.STATE}
        return {kind: run_sql(self.head, _head_backup.QUERIES[kind]) for kind in kinds}

    def restore(self, file, replace=False):
        return restore(self.keys, file, self.home, replace=replace)


@pytest.fixture
def side(store_url, tmp_path):
    return Side(tmp_path / "home", store_url)


def test_a_backup_has_every_column_of_every_table(tmp_path):
    queries = " ".join(_head_backup.QUERIES.values())
    for table in HEAD_STORE.tables:
        found = run_sql(tmp_path / "store", f"SELECT name FROM pragma_table_info('{table}')")
        columns = [name for (name,) in found if name not in ("id", "last_write")]
        assert f"SELECT {', '.join(columns)} FROM {table}" in queries


async def test_a_store_in_use_is_copied_whole_to_the_other_kind(side, postgres, supervisor, tmp_path):
    store = await side.fill(supervisor)
    change(side.head, "UPDATE head_state SET epoch = 5000000000")
    back_up(side.keys, file := tmp_path / "backup", side.home)
    assert SECRET.encode() not in file.read_bytes()
    other = Side(tmp_path / "other", postgres.new_store() if isinstance(side.keys, Path) else None)
    restored = other.restore(file)
    assert (restored.has_head, restored.lacks_token) == (True, False)
    assert all(side.rows().values())
    assert other.rows() == side.rows()
    copy = await other.open(supervisor)
    assert await read_everything(copy) == await read_everything(store)
    assert await copy.begin_epoch() > 5_000_000_000


async def test_a_restore_replaces_work_only_if_asked_and_lowers_no_number(side, supervisor, tmp_path):
    store = await side.fill(supervisor)
    back_up(side.keys, file := tmp_path / "backup", side.home)
    await store.update_actor("named", "named", 9, None, True, None)
    await store.update_actor("later", "later", 4, None, True, None)
    await store.remove_deployment("model")
    epoch, before = await store.begin_epoch(), side.rows()
    await actors.stop(store)
    with pytest.raises(runtime.ConfigError, match="already has actors; give --replace"):
        side.restore(file)
    assert not side.restore(KEYS_ONLY).has_head
    assert side.rows() == before

    side.restore(file, replace=True)
    assert run_sql(side.head, "SELECT epoch FROM head_state")[0][0] > epoch
    found = await read_everything(await side.open(supervisor))
    assert [each.current.name for each in found["deployments"]] == ["model"]
    assert [each.incarnation for each in found["actors"]] == [9]
    assert dict(found["names"]) == {"named": 9, "gone": 2, "later": 4}


def test_a_store_whose_head_is_running_gets_only_the_keys(side):
    if isinstance(side.head, Path):
        with side.home.register("head"):
            restored = side.restore(PINNED)
    else:
        open_database(side.head, _lease.HEAD_LEASE).close()
        head = _lease.HeadRecord("id", "seat", "url", "", "", "", 1)
        transact(side.head, lambda each: _lease.take(each, head, 60))
        restored = side.restore(PINNED)
    assert not restored.has_head
    assert not any(side.rows().values())


async def test_the_backup_of_version_2_restores(side, supervisor, tmp_path):
    """`Side.fill` made it. Never make it again."""
    side.restore(PINNED)
    found = await read_everything(await side.open(supervisor))
    assert [(each.spec.name, each.incarnation) for each in found["actors"]] == [("named", 2)]
    assert found["earlier"].program.env.variables == {"KEY": SECRET}
    assert (found["output"].data, found["code"].files) == (b"hello", {"app.py": b"pass"})
    assert {kind for kind, rows in side.rows().items() if not rows} == {
        "head requests",
        "head request reports",
    }
    assert Side(tmp_path / "other", token="another").restore(PINNED).lacks_token


async def test_a_head_that_was_a_file_beside_postgres_moves_in_once(postgres_url, supervisor, tmp_path):
    old, new = Side(tmp_path / "home"), Side(tmp_path / "home", postgres_url)
    await actors.stop(await old.fill(supervisor))
    new.home.set_postgres(str(new.head))
    bring_head_to_postgres(new.head, new.home)
    assert not any(new.rows().values()), "a file that is left from before a move is not brought in"

    (new.home.path / "store.json").write_text(json.dumps({"version": 1, "postgres": str(new.head)}))
    assert back_up(new.keys, tmp_path / "backup", new.home)[_head_backup.DEPLOYMENTS] == 1
    open_database(new.head, _lease.HEAD_LEASE).close()
    other = _lease.HeadRecord("id", "seat", "url", "", "", "", 1)
    transact(new.head, lambda each: _lease.take(each, other, 600))
    with pytest.raises(runtime.ConfigError, match="the deployments in .* stop the other heads"):
        bring_head_to_postgres(new.head, new.home)
    transact(new.head, lambda each: _lease.sign_out(each, other))
    bring_head_to_postgres(new.head, new.home)
    assert new.rows() == old.rows()
    await (await new.open(supervisor)).remove_deployment("model")
    bring_head_to_postgres(new.head, new.home)
    assert new.rows()[_head_backup.DEPLOYMENTS] == []
