"""In a replica of a keyed deployment: an instance for each key, whose turns are transactions.

Start with `_host.py`, and then read `_key.py`.
"""
