"""Getting the user's classes and functions to a worker, with the project's own modules in a bundle.

`_capture.py` runs in the caller, and `_load.py` undoes it in the worker. Start with those two.
`_snapshots.py` adds what an import cannot give, and `_creator.py` describes the process for a worker to copy.
"""
