"""Starting, watching and stopping heads and nodes, for `runtime start` and `open_cluster`.

It runs in the process that starts them, except for `_pair.py`, which is a program of its own, and its
parts `_children.py` and `_supervisor.py`. Start with `_starter.py`.
"""
