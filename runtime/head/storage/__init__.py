"""In the head: what it writes to disk, which is its SQLite store and the log of events.

Start with `_store.py`.
"""
