"""What the head and the node agent both run: start-up and signals, the log keeper and metric totals.

Start with `_process.py`.
"""
