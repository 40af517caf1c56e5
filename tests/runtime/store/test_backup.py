"""Backups, within each store and between the two."""

import shutil
from pathlib import Path

import pytest

import runtime
from runtime.model._store_url import PostgresUrl
from runtime.model.keyed._records import Failure, Receipt, Timer
from runtime.store import _backup_file
from runtime.store._backup import back_up, restore
from runtime.store._backup_file import write_backup
from runtime.store._opening import open_database
from runtime.store._schema import KEY_STORE
from tests.runtime.store.conftest import NAME, Owner, open_store, post, run_sql

PINNED = Path(__file__).with_name("version_1")
ODD = "a\0\udc80%".encode(errors="surrogatepass")


async def fill(store):
    """What the files in `version_1` were made with. Never make those again."""
    me = await Owner(store).seize_all()
    receipts = [Receipt(b"m-17", b"result", b"digest")]
    await me.commit(ODD, state=b"one", receipts=receipts, timers={"idle": Timer(0, "expire", b"args")})
    await me.commit(b"b", posts=[post(b"c", b"first"), post(b"c", b"second"), post(b"d", receiver=b"ref")])
    due = {each.key: each for each in (await me.poll()).due}
    await me.send(failures=[Failure(due[b"d"].id, 3, "boom", 1e10)])
    await (await Owner(store, deployment="carts").seize_all()).commit(b"e", state=b"")
    return me


async def check_filled(place):
    async with open_store(place) as store:
        run_sql(place, "UPDATE keyed_receipts SET expires = 1e11")
        me = await Owner(store).seize_all()
        loaded = await me.load(ODD, b"m-17")
        assert (loaded.state, loaded.receipts) == (b"one", [Receipt(b"m-17", b"result", b"digest")])
        due = sorted((await me.poll()).due, key=lambda each: each.key)
        assert [(each.key, each.lane, each.timer, each.method, each.arguments) for each in due] == [
            (ODD, "", "idle", "expire", b"args"),
            (b"c", "sender", None, "receive", b"first"),
            (b"c", "sender", None, "receive", b"second"),
        ]
        [failing] = (await store.read_key(NAME, b"d")).pending
        assert (failing.receiver, failing.attempts, failing.error) == (b"ref", 3, "boom")
        assert await store.list_keys("carts", b"", b"", 9) == [b"e"]
        assert await me.commit(ODD, handles=due[0].id, timers={"idle": Timer(0, "", b"")}) == "committed"
        return [each.id for each in due]


async def test_a_running_store_is_copied_to_the_other_kind(place, store, tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(_backup_file, "_FRAME_ROWS", 2)
    await fill(store)
    back_up(place, tmp_path / "backup")
    other = tmp_path / "other.sqlite" if isinstance(place, PostgresUrl) else PostgresUrl(postgres.new_store())
    restore(other, tmp_path / "backup", replace=False)
    assert min(await check_filled(other)) > 4, "no id is used again"


async def test_a_restore_replaces_keys_only_if_asked_and_fences_their_owners(place, store, tmp_path):
    me = await fill(store)
    back_up(place, tmp_path / "backup")
    await me.commit(b"later", state=b"x", posts=[post(b"c")])
    with pytest.raises(runtime.ConfigError, match="already has keys.*--replace"):
        restore(place, tmp_path / "backup", replace=False)
    assert await me.commit(ODD, state=b"two") == "committed"

    restore(place, tmp_path / "backup", replace=True)
    assert await me.commit(ODD, state=b"three") == "fenced"
    assert await store.list_keys(NAME, b"later", b"", 9) == []
    await check_filled(place)


async def test_a_backup_is_of_one_moment(place, store, tmp_path, monkeypatch):
    await fill(store)
    write_frame = _backup_file._write_frame

    def write_while_messages_vanish(file, kind, rows):
        if kind == "key states":
            run_sql(place, "DELETE FROM keyed_pending")
        write_frame(file, kind, rows)

    monkeypatch.setattr(_backup_file, "_write_frame", write_while_messages_vanish)
    assert back_up(place, tmp_path / "backup")["key messages"] == 4


def test_a_bad_file_changes_nothing(tmp_path):
    whole, file, place = (PINNED / "backup").read_bytes(), tmp_path / "backup", tmp_path / "keys"
    write_backup(file, [("a later kind", [(1,)])])
    cases = [(file.read_bytes(), "newer release"), (whole.replace(b" 1\n", b" 3\n", 1), "newer release")]
    cases += [((PINNED / "keys.sqlite").read_bytes(), "not a backup"), (whole + whole, "damaged")]
    for at in range(0, len(whole), 5):
        flipped = whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
        cases += [(each, "not a backup|cut short or damaged") for each in (whole[:at], flipped)]
    for data, message in cases:
        file.write_bytes(data)
        with pytest.raises(runtime.ConfigError, match=message):
            restore(place, file, replace=True)
    assert not place.exists()


def test_a_backup_replaces_only_a_backup_and_only_when_it_is_whole(tmp_path):
    def failing():
        yield (1,)
        raise runtime.StoreUnavailable("it went away")

    shutil.copy(PINNED / "backup", file := tmp_path / "backup")
    with pytest.raises(runtime.StoreUnavailable):
        write_backup(file, [("rows", failing())])
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], (PINNED / "backup").read_bytes())
    file.write_text("a thesis")
    with pytest.raises(runtime.ConfigError, match="is not a backup"):
        write_backup(file, [])


async def test_the_files_of_version_1_open(place, postgres, tmp_path):
    restore(place, PINNED / "backup", replace=False)
    await check_filled(place)
    if isinstance(place, PostgresUrl):
        postgres.sql((PINNED / "postgres.sql").read_text(), url := postgres.new_store())
        await check_filled(PostgresUrl(url))
    else:
        await check_filled(Path(shutil.copy(PINNED / "keys.sqlite", tmp_path / "pinned.sqlite")))


def test_a_newer_postgres_store_is_refused(postgres_url):
    run_sql(place := PostgresUrl(postgres_url), "UPDATE runtime_formats SET version = 99")
    with pytest.raises(runtime.ConfigError, match="version 99 .* upgrade"):
        open_database(place, KEY_STORE)
