"""Turning an `Env` into bundles of files and uploading them, in the process that starts the work.

`node/envs` builds the result. Start with `_shipping.py`.
"""
