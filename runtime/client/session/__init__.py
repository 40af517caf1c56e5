"""One process's connection to a cluster, whether that process is a client or a worker.

Start with `_session.py`.
"""
