"""In the head: launching and terminating nodes, and explaining why work waits.

`_plan.py` makes the decisions, and `_autoscaler.py` carries them out. Start with the first.
"""
