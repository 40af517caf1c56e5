"""In a worker: running the functions that `run` and `map` send. Start with `_runner.py`."""
