"""Ordinary programs that use a keyed actor in a less usual way. These run on a simulated cluster."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
import trio

import actors
from runtime import Settings, with_key
from tests.runtime.scripted import Tally, scripted
from tests.runtime.worker.keyed.cast import Listener, Room, noted, seen


@dataclass
class Account:
    id: UUID = field(default_factory=uuid4)
    balance: int = 0
    tally: Tally | None = None

    def __post_init__(self):
        if self.balance < 0:
            raise ValueError("it is overdrawn")


class Bank(actors.Actor, keyed=True):
    state: Account

    def __init__(self):
        self.me = actors.current(self)
        if actors.current_key() == "assigns":
            self.state = Account()

    async def id(self) -> UUID:
        return self.state.id

    async def add(self, amount: int, note: object = object()) -> int:
        self.state.balance += amount
        return self.state.balance

    async def close(self) -> None:
        del self.state

    async def keep(self, tally: Tally) -> None:
        self.state.tally = tally

    async def overdraw_later(self) -> None:
        actors.post(self.me.add, -1)

    async def audit_later(self) -> None:
        actors.set_timer("audit", 0, self.audit)
        actors.post(self.me.audit)

    @actors.readonly
    async def audit(self) -> None:
        seen.append(("audit", actors.current_key()))

    @actors.readonly
    async def count(self) -> int:
        return await self.state.tally.add()

    @actors.readonly
    async def balance(self, spoils: bool = False) -> int:
        if spoils:
            self.state.balance = 99
            raise ValueError("spoiled")
        return self.state.balance


@scripted
async def test_a_state_is_neither_shared_nor_silently_lost(stage, cluster):
    banks = await cluster.deploy(Bank, name="banks")
    a, b = with_key(banks, "a"), with_key(banks, "b")
    with pytest.raises(RuntimeError, match="not in its constructor"):
        await with_key(banks, "assigns").add(1)
    ids = [await a.id(), await b.id()]
    await b.close()
    async with cluster.keys("banks") as keys:
        assert [key async for key in keys] == ["a"]
    assert len({*ids, await b.id()}) == 3
    with pytest.raises(actors.EncodingError, match="overdrawn"):
        await a.add(-1)
    await b.overdraw_later()
    await cluster.delete_key("banks", "b")
    async with cluster.keys("banks") as keys:
        assert [key async for key in keys] == ["a"]
    await cluster.undeploy("banks")
    await cluster.deploy(Bank, name="banks")
    with actors.use_idempotency_key("once"):
        assert (await a.add(1), await a.add(1)) == (1, 1)
    assert await a.id() == ids[0]


@scripted
async def test_read_only_methods_as_handlers_with_refs_and_with_errors(stage, cluster):
    a = with_key(await cluster.deploy(Bank), "a")
    await a.audit_later()
    await trio.sleep(0.2)
    assert noted("audit") == [("a",)] * 2
    with pytest.raises(ValueError, match="spoiled"):
        await a.balance(spoils=True)
    assert await a.balance() == 0
    await a.keep(tally := await cluster.spawn(Tally, restart="permanent"))
    assert await a.count() == 1
    await actors.kill(tally)
    assert await a.count() == 1


class SmallRoom(Room, mailbox=4):
    @asynccontextmanager
    async def lifespan(self):
        async with actors.open_background() as nursery:
            if actors.current_key() == "eager":
                nursery.start_soon(actors.current(self).say, "background")
                await trio.sleep(0.1)
            yield

    async def echo(self, size: int) -> bytes:
        await self.say("echo")
        return bytes(size)


@scripted
async def test_tells_and_watchers_are_not_refused_and_fill_nothing(stage, cluster):
    rooms, counts = await cluster.deploy(SmallRoom), {}
    lobby, texts = with_key(rooms, "lobby"), [str(number) for number in range(20)]

    async def watch(number, task_status):
        async with lobby.watch() as items:
            await anext(items)
            task_status.started()
            async for counts[number] in items:
                pass

    with trio.fail_after(5):
        async with actors.open_background() as nursery:
            for number in range(20):
                await nursery.start(watch, number)
            for text in texts:
                await actors.tell(lobby.say, text, 0.01)
            await trio.sleep(1)
    assert (await lobby.history(), list(counts.values())) == (texts, [20] * 20)
    assert [await with_key(rooms, "eager").say(text) for text in "ab"] == [1, 3]


@pytest.mark.parametrize("settings", [Settings(max_message_size=2**20, max_state_size=900_000)])
@scripted
async def test_a_turn_too_large_to_commit_fails_alone(stage, cluster, settings):
    lobby = with_key(await cluster.deploy(SmallRoom), "lobby")
    with pytest.raises(actors.EncodingError, match="max_message_size"):
        await lobby.say("x" * 800_000)
    with actors.use_idempotency_key("once"):
        assert len(await lobby.echo(1_000_000)) == 1_000_000
        with pytest.raises(actors.EncodingError, match="already committed"):
            await lobby.echo(1_000_000)
    assert await lobby.history() == ["echo"]


@pytest.mark.parametrize("is_keyed", [True, False])
@scripted
async def test_many_posts_to_a_slow_receiver_hold_up_no_other_key(stage, cluster, is_keyed):
    rooms = await cluster.deploy(Room, name="rooms")
    lobby, senders = with_key(rooms, "lobby"), [with_key(rooms, str(number)) for number in range(12)]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ("_MAX_LANES", 8), ("_LANES_OF_A_KEY", 4), ("_LANES_OF_A_RECEIVER", 4):
            patch.setattr(f"runtime.worker.keyed._messages.{name}", value)
        listener = await cluster.spawn(SlowListener)
        await actors.tell(lobby.say if is_keyed else listener.hear, "first", 3)
        for sender in senders:
            await (sender.pass_on("rooms", "lobby", ["hi"]) if is_keyed else sender.report_to(listener))
        await with_key(rooms, "other").remind("a", 0, "rung")
        await trio.sleep(1)
        assert (len(noted("ring")), len(noted("say"))) == (1, 1)
        await trio.sleep(3)
    assert len(noted("say")) == 13


class SlowListener(Listener):
    async def hear(self, key: str, seconds: float = 0) -> None:
        seen.append(("say", key))
        await trio.sleep(seconds)
