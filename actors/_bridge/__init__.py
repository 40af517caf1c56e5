"""The bridge between Trio, on which everything is implemented, and asyncio or synchronous code.

Only a process that runs such code imports it. Lower layers reach it through `load_bridge`, which loads
`backend.py`. Start with `caller.py` for calls into Trio, and `hosting.py` for actors that run on asyncio.
"""
