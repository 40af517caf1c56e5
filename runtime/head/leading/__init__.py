"""Standby heads: taking the lease that makes a head the leader, keeping it, and giving it up.

Start with `_candidate.py`.
"""
