"""In a worker: running one attempt of a job's command. Start with `_runner.py`."""
