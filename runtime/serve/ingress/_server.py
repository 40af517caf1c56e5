"""The ingress actor."""

import actors


class Ingress(actors.Actor):
    def __init__(self, listener_fd: int) -> None:
        self._listener_fd = listener_fd
