"""Plain data that the processes exchange: specs, status, and what `cluster.toml` says.

Every process uses it. Some of these classes are in the head's store, so they and their fields must keep their
names. Start with `_specs.py`.
"""
