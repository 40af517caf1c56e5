"""Shared values: making them, moving them to the nodes that need them, and releasing them.

Start with `_holder.py`. How a message names a shared value is in `actors/_values/shared.py`.
"""
