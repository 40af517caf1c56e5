"""The plain data of keyed actors: keys and shards, and what replicas ask of the key store.

Start with `_records.py`.
"""
