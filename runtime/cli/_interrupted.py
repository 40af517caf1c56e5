"""The exception for a command that a signal ended. It is not in `_signals.py`, which is slow to import."""


class Interrupted(Exception):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
