"""Actors for the cluster's tests."""

import ctypes
import logging
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trio

import actors
import runtime


class Counter(actors.Actor):
    def __init__(self, start: int = 0):
        self.n = start

    async def add(self, by: int = 1) -> int:
        self.n += by
        return self.n

    @actors.idempotent
    async def pid(self) -> int:
        return os.getpid()

    async def exit(self, code: int) -> None:
        os._exit(code)

    async def say(self, text: str) -> None:
        print(text)
        logging.getLogger("app").info("logged %s", text)
        os.write(2, b"from below Python\n")

    async def spawn_child(self) -> "Counter":
        return await runtime.current_cluster().spawn(Counter)

    async def start_subprocess(self) -> int:
        self.subprocess = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        return self.subprocess.pid

    async def hold_gil(self, seconds: int, flag: Path) -> str:
        flag.touch()
        ctypes.PyDLL(None).sleep(seconds)
        return "done"

    @actors.blocking
    def block_for_ever(self, flag: Path) -> None:
        flag.touch()
        ctypes.CDLL(None).sleep(600)

    async def wait_for_ever(self, flag: Path) -> None:
        flag.touch()
        await trio.sleep_forever()


class Diarist(actors.Actor):
    """Writes its starts and ends to a file."""

    def __init__(self, diary: Path, name: str, start: str = "well"):
        self.diary, self.name, self.start = diary, name, start

    def note(self, event):
        with self.diary.open("a") as file:
            file.write(f"{self.name} {event} {os.getpid()}\n")

    @asynccontextmanager
    async def lifespan(self):
        self.note("starting")
        if self.start == "raising":
            raise KeyError("no such model")
        if self.start in ("exiting", "never"):
            print("my last words", file=sys.stderr)
            if self.start == "exiting":
                os._exit(3)
            await trio.sleep_forever()
        yield
        self.note("stopped")


def read_diary(diary):
    return [tuple(line.split()) for line in diary.read_text().splitlines()] if diary.exists() else []


def events(diary):
    return [f"{name} {event}" for name, event, _ in read_diary(diary)]


def pids(diary):
    return {int(pid) for _, _, pid in read_diary(diary)}


async def used(cluster):
    nodes = (await cluster.status()).nodes
    return sum(amount for node in nodes if node.state == "alive" for amount in node.used.values())
