"""The head's process, which decides where work runs, what restarts and which nodes are dead.

No call between actors passes through it. Start with `_tree.py`, its supervision tree. Jobs are in `_jobs.py`.
"""
