"""The SQL of the key store, written once for SQLite and Postgres, and the actors that run it.

Start with `_schema.py`, then `_sql.py` and `_exchange.py`.
"""
