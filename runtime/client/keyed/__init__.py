"""Keyed actors as a caller sees them: who owns a key, and the key store."""
