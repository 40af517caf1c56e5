"""The fork server, a process that forks and reaps a node's workers, and the node agent's client for it.

Start with `_protocol.py`, and then `_server.py`.
"""
