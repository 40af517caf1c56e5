"""The actor through which tests watch and steer other actors, in any process."""

import trio

import actors
from actors.wire import ChangeNotifier


class Probe(actors.Actor, concurrency=1000, grace=0):
    def __init__(self):
        self._notes = []
        self._changes = ChangeNotifier()

    async def note(self, what):
        self._notes.append(what)
        self._changes.notify()

    async def notes(self):
        return self._notes

    async def wait_for(self, what, times=1):
        await self._changes.wait_until(lambda: self._notes.count(what) >= times)


async def note_despite_cancellation(probe, what):
    with trio.move_on_after(10, shield=True):
        await probe.note(what)
