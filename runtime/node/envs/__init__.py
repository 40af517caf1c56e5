"""A node's environments: building them, caching them and starting workers in them.

`_agent.py` and what it imports run in the environment agent, a process of its own. The rest runs in the node
agent. Start with `_launchers.py`.
"""
