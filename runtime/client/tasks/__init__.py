"""`run` and `map`, in the caller's process. It leases workers from the head and sends tasks straight to them.

Start with `_tasks.py`.
"""
