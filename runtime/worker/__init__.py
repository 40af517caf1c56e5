"""A worker's process, which runs one incarnation of one actor.

The fork server imports all of this before it forks. Start with `_main.py`.
"""
