"""The process that has the SQLite key store. The head starts it, and `runtime/store/` has its SQL."""
