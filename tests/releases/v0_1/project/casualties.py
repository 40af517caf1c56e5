"""Actors that end in each of the ways that the store can record."""

import os
import time

import actors


class Casualty(actors.Actor):
    async def crash(self) -> None:
        raise ValueError("on purpose")

    async def exit_process(self) -> None:
        os._exit(3)

    async def block(self) -> None:
        time.sleep(600)

    async def fill_memory(self) -> None:
        self.hoard = b"x" * 600 * 1024**2
