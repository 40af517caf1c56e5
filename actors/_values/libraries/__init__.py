"""The forms in which the values of well-known libraries are sent. Each file here covers one library.

A file is imported, and its library with it, only when a value needs it. `../formats.py` has the fixed list.
"""
