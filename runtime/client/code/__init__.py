"""Getting the user's classes and functions to a worker, with the project's own modules in a bundle.

`_capture.py` runs in the caller, and `_load.py` undoes it in the worker. Start with those two.
"""
