"""In the head: the dashboard's web server, and the page in `static`.

Start with `_server.py`, and then `_routes.py`.
"""
