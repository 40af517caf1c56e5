"""The plain data of deployments, and the formats of their requests, for every process that serves.

Start with `_spec.py`.
"""
