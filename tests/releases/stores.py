"""Editing the bytes in a store without knowing its schema."""

import sqlite3
from contextlib import closing


def replace_in_store(path, old, new):
    """Replace text in every value. The lengths must be equal, because encoded values record them."""
    assert len(old.encode()) == len(new.encode())
    with closing(sqlite3.connect(path)) as store, store:
        for table, column, row, value in values_in(store):
            changed = (
                value.replace(old, new) if type(value) is str else value.replace(old.encode(), new.encode())
            )
            if changed != value:
                store.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (changed, row))


def read_store(path):
    """All of its text and blobs, joined. In the file itself, a long value is split between pages."""
    with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as store:
        return b"\n".join(each.encode() if type(each) is str else each for *_, each in values_in(store))


def values_in(store):
    columns = store.execute(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    ).fetchall()
    return [
        (table, column, row, value)
        for table, column in columns
        for row, value in store.execute(f"SELECT rowid, {column} FROM {table}")
        if isinstance(value, str | bytes)
    ]
