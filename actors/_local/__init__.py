"""Running actors: the callee's half of a call, mailboxes, lifespans and supervisors.

It runs in the process where the actor lives. Start with `running_actor.py`. A call arrives in `incoming.py`,
waits in `mailbox.py` and runs in `turns.py`. `supervisor.py` carries out what `restart_policy.py` decides.
"""
