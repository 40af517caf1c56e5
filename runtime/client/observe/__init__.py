"""Asking a cluster's processes what they are doing, for the commands and the dashboard, and tracing calls.

Start with `_survey.py`, which is behind `runtime tree`.
"""
