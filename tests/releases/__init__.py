"""What each release left with its users, and tests that today's code still honours it.

Each release has a folder here. See "Pinned releases" in docs/guides/testing.md.
"""
