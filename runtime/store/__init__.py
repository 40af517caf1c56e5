"""The key store and the tables of the head's store, written once for SQLite and Postgres, and backups.

Start with `_sql.py`. Then read `_schema.py` and `_exchange.py` for keys, or `_head_schema.py` for the head.
"""
