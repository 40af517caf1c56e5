"""The bridge between Trio, where everything is implemented, and asyncio or synchronous code.

A Trio program imports only `_portal`, `_entrances` and `_mistakes`, none of which imports asyncio.
"""
