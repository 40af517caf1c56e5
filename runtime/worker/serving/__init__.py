"""In a replica's worker: health checks, and the methods that the ingress calls.

Start with `_ingress_methods.py`.
"""
