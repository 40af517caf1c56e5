"""Carrying messages between two processes: TCP, TLS, WebSocket, the handshake and reliable delivery.

It runs in every process that has an endpoint, and knows nothing about actors' classes. Start with
`messages.py` for what is sent, then `session.py` for how it survives a broken connection.
"""
