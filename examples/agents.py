"""A backend for AI agents, with a conversation for each key. It kills its own node in mid-reply.

`send` stores the user's message and posts `answer` in one transaction. From then on the reply is owed, even
if the node or the client dies: a post is tried until it commits, and it commits once.
"""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import trio

import actors
import runtime


@dataclass
class ToolCall:
    name: str
    argument: str
    result: str = ""


@dataclass
class Message:
    role: str
    text: str
    answers: int | None = None
    """For a reply, the number of the message that it answers."""


async def model(messages: list[Message], calls: list[ToolCall]) -> AsyncIterator[str | ToolCall]:
    """A scripted stand-in for a language model. Put your own here: it yields words, or tools to call."""
    question = messages[-1].text
    if not calls and "weather in " in question:
        for city in question.partition("weather in ")[2].rstrip("?").split(" and "):
            yield ToolCall("weather", city)
    elif not calls and question.startswith("Remind me to "):
        yield ToolCall("remind", question.removeprefix("Remind me to "))
    else:
        for word in (" ".join(each.result for each in calls) or "Once upon a time " * 100).split():
            await trio.sleep(0.1)
            yield f"{word} "


class Agent(actors.Actor, keyed=True):
    state: list[Message]

    def __init__(self) -> None:
        # Only `state` is stored. These let read-only methods reach the turn that is running.
        self._drafts: dict[int, str] = {}
        self._answering = trio.CancelScope()

    @runtime.endpoint
    @actors.idempotent  # Safe, because the store says whether an attempt has committed.
    async def send(self, text: str) -> int:
        """Store a message, after any reply that is being written, and return its number."""
        self.state.append(Message("user", text))
        actors.post(actors.current(self).answer, len(self.state) - 1)
        return len(self.state) - 1

    async def answer(self, number: int) -> None:
        """One long turn. After a crash it starts again, so its tools must be safe to repeat."""
        self._drafts[number], calls, needs_model = "", list[ToolCall](), True
        with trio.CancelScope() as self._answering:
            while needs_model:
                needs_model = False
                async with trio.open_nursery() as tools:
                    async for piece in model(self.state[: number + 1], calls[:]):
                        if isinstance(piece, ToolCall):
                            calls.append(piece)
                            tools.start_soon(self._use_tool, piece)
                            needs_model = True
                        else:
                            self._drafts[number] += piece
        ending = "[cancelled]" if self._answering.cancelled_caught else ""
        self.state.append(Message("agent", (self._drafts.pop(number) + ending).strip(), number))

    async def _use_tool(self, call: ToolCall) -> None:
        if call.name == "remind":
            actors.set_timer(f"reminder to {call.argument}", 1, self._remind, call.argument)
            call.result = "I will remind you."
        else:
            await trio.sleep(0.5)  # In place of a request to a weather service.
            call.result = f"It is sunny in {call.argument}."

    async def _remind(self, text: str) -> None:
        self.state.append(Message("reminder", text))

    @runtime.endpoint
    @actors.readonly
    async def cancel(self) -> None:
        """Cut short the reply that is being written, and its tools."""
        self._answering.cancel()

    @runtime.endpoint
    @actors.readonly
    @actors.stream
    async def reply(self, number: int) -> AsyncIterator[str]:
        """Yield the reply to a message as it grows. The last item is the stored one."""
        commits, shown = aiter(actors.commits()), ""
        while not (stored := [each.text for each in self.state if each.answers == number]):
            if (draft := self._drafts.get(number, shown)) != shown:
                yield (shown := draft)
            with trio.move_on_after(0.05):
                await anext(commits)
        yield stored[0]

    @runtime.endpoint
    @actors.readonly
    @actors.stream
    async def watch(self, start: int = 0) -> AsyncIterator[Message]:
        """Yield each stored message from the number `start` on."""
        async for _ in actors.commits():
            for message in self.state[start:]:
                yield message
            start = max(start, len(self.state))


async def print_until_reminder(agent: Agent) -> None:
    seen = 0
    while True:
        with suppress(actors.ActorDied, actors.ActorUnreachable):  # Then watch again, from where it stopped.
            async with agent.watch(seen) as messages:
                async for message in messages:
                    print(f"{message.role}: {message.text}")
                    seen += 1
                    if message.role == "reminder":
                        return


async def send_and_read_some(agent: Agent, text: str) -> None:
    async with agent.reply(await agent.send(text)) as drafts:
        print(f"  (streamed so far: {await anext(drafts)}...)")


async def main() -> None:
    # The head's node has no CPUs, so the agent runs on a node that is launched for it.
    async with runtime.open_cluster(cpus=0, config=Path(__file__).with_name("cluster.toml")) as cluster:
        agents = await cluster.deploy(Agent, route="/agents", resources={"CPU": 1})
        agent = runtime.with_key(agents, "ada")
        status = await cluster.status()
        [node] = [each for each in status.nodes if each.id == status.deployments[0].replicas[0].node]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(print_until_reminder, agent)

            await send_and_read_some(agent, "Tell me a story.")
            await agent.cancel()

            await send_and_read_some(agent, "What is the weather in Oslo and Lima and Pune?")
            os.kill(node.pid, signal.SIGKILL)
            print("  (killed the agent's node)")

            await agent.send("Remind me to pack.")


if __name__ == "__main__":
    trio.run(main)
