"""In the head: which node each piece of work goes to.

`_placement.py` makes the decisions, and `_scheduler.py` is the actor around it. Start with the first.
`_arrangement.py` fits all the slots of a gang at once.
"""
