"""Apart from the handling of signals, which is slow to import."""


class Interrupted(Exception):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number
