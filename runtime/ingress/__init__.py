"""The ingress, a process on each node that turns HTTP and gRPC requests into calls to replicas.

The node agent starts it as a worker when it is first needed. Start with `_server.py`.
"""
