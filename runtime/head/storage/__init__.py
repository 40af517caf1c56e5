"""In the head: its store, the journal of events, and the keeper of the key store.

Start with `_store.py`.
"""
