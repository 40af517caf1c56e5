"""Log files and log lines, in every process that writes or reads them.

Start with `_files.py`, which describes the format on disk.
"""
