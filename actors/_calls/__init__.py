"""Defining actors and calling them: the `Actor` class, the decorators, refs, and the caller's half of a call.

It runs in every process that defines or calls an actor. Start with `refs.py`, and follow a call through
`calling.py` to `outgoing.py`. `scope.py` has the protocols through which it uses the layers above.
"""
