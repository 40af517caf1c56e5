"""In the head: which nodes and which clients are alive.

Start with `_membership.py`.
"""
