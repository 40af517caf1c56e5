"""Actors in other processes: endpoints, the links between them, and finding out where an actor is.

It runs in every process of a cluster, clients included. Start with `endpoint.py`, then `link.py`.
"""
