"""Small things that every process needs: settings, `RUNTIME_HOME`, TLS files and Linux-only calls.

Nothing here knows about heads, nodes or deployments. Start with `_settings.py`.
"""
