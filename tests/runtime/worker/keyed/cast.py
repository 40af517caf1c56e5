"""Keyed actors for the tests. Simulated replicas share this process, so they can note things in `seen`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import trio

import actors
import runtime
from runtime.client.session._session import current_session
from runtime.testing._machines import current_process

seen = []


@dataclass
class Chat:
    lines: list[str] = field(default_factory=list)


class Room(actors.Actor, keyed=True, mailbox=50):
    state: Chat

    @asynccontextmanager
    async def lifespan(self):
        seen.append(("up", actors.current_key(), len(self.state.lines)))
        if actors.current_key() == "hangs at first" and len(noted("up")) == 1:
            await trio.sleep_forever()
        yield
        seen.append(("down", actors.current_key(), len(self.state.lines)))

    async def say(self, text: str, seconds: float = 0) -> int:
        seen.append(("say", text))
        self.state.lines.append(text)
        await trio.sleep(seconds)
        return len(self.state.lines)

    @actors.idempotent
    async def insist(self, text: str, seconds: float) -> int:
        return await self.say(text, seconds)

    @actors.shielded
    async def finish(self, text: str) -> int:
        return await self.say(text, 1)

    async def fail(self, text: str) -> None:
        self.state.lines.append(text)
        actors.set_timer("never", 0, self.say, "timer")
        actors.post(actors.current(self).say, "post")
        raise ValueError(text)

    async def spoil(self, how: str) -> object:
        self.state.lines.append({"type": 1, "size": "x" * 2000}.get(how, "fine"))
        return object() if how == "result" else None

    @actors.readonly
    async def history(self) -> list[str]:
        return self.state.lines

    @actors.readonly
    async def scribble(self) -> None:
        self.state.lines.append("lost")

    @actors.readonly
    async def where(self) -> str:
        return current_session().endpoint.address.id

    @actors.readonly
    @actors.stream
    async def watch(self) -> AsyncIterator[int]:
        async for _ in actors.commits():
            yield len(self.state.lines)

    @actors.stream
    async def dictate(self, words: list[str]) -> AsyncIterator[str]:
        for word in words:
            self.state.lines.append(word)
            yield word
            await trio.sleep(1)

    async def remind(self, name: str, seconds: float | None, text: str = "", pause: float = 0) -> None:
        if seconds is None:
            actors.cancel_timer(name)
        else:
            actors.set_timer(name, seconds, self._ring, text)
        await trio.sleep(pause)

    async def _ring(self, text: str) -> None:
        seen.append(("ring", text, trio.current_time()))
        if text == "broken":
            raise ValueError("the bell is broken")
        if text == "fatal":
            current_process.get().kill()
            await trio.sleep_forever()
        self.state.lines.append(text)

    async def pass_on(self, deployment: str, key: str, texts: list[str]) -> None:
        rooms = await runtime.current_cluster().lookup(Room, deployment)
        for text in texts:
            actors.post(runtime.with_key(rooms, key).say, text)

    async def report_to(self, listener: "Listener") -> None:
        actors.post(listener.hear, actors.current_key())

    async def call_myself(self, readonly: bool) -> object:
        self.state.lines.append("uncommitted")
        me = actors.current(self)
        return await (me.history() if readonly else me.say("again"))

    async def clear(self) -> None:
        del self.state


class Listener(actors.Actor):
    async def hear(self, key: str) -> None:
        seen.append(("heard", key))
        if seen.count(("heard", key)) == 1:
            raise ValueError("say that again")


def noted(kind):
    return [each[1:] for each in seen if each[0] == kind]
