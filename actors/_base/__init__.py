"""Errors, causes of death, limits and small tools. Every process uses them.

This is the lowest layer, and imports nothing else of ours. Start with `errors.py` and `causes.py`.
"""
