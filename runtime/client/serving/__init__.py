"""Handles and routers, which choose a replica for each request in the caller's own process.

Start with `_handles.py`, and then `_routing.py`.
"""
