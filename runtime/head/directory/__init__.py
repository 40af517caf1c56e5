"""In the head: every cluster actor's record, name and owner, and its restarts.

Start with `_cluster_actor.py`, which is the life of one actor.
`_reservation.py` is the life of one gang's slots.
"""
