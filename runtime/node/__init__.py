"""The node agent's process, which starts one machine's workers and reports their deaths.

Start with `_tree.py`, its supervision tree, and then `_agent.py`.
"""
