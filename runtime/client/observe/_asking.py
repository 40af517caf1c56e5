"""Putting one question to many processes, of which some may be stuck or gone."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import trio

import actors
from actors.wire import REGISTRY_SERVICE, ActorSummary, Address, Endpoint, Registry, Service, open_nursery
from runtime.base.logs._query import matches
from runtime.services._observing import FoundActor

K = TypeVar("K")
T = TypeVar("T")

PROCESS_SECONDS = 2.0
"""How long a process has to answer."""
NODE_SECONDS = PROCESS_SECONDS + 4.0
"""How long a node has to answer for its workers."""


def registry_at(endpoint: Endpoint, address: Address) -> Registry:
    return endpoint.service(Registry, Service(address, REGISTRY_SERVICE))


def pid_and_node(summary: ActorSummary) -> tuple[int | None, str | None]:
    location = summary.location
    return (location.pid, location.node) if location else (None, None)


async def ask_all(subjects: Iterable[K], question: Callable[[K], Awaitable[T]], seconds: float) -> dict[K, T]:
    """Ask about all the subjects at once, and return the answers that arrive within `seconds`."""
    answers: dict[K, T] = {}

    async def ask(subject: K) -> None:
        with suppress(actors.ActorDied, actors.ActorUnreachable), trio.move_on_after(seconds):
            answers[subject] = await question(subject)

    async with open_nursery() as nursery:
        for subject in subjects:
            nursery.start_soon(ask, subject)
    return answers


async def find_in_processes(registries: list[Registry], query: str) -> list[FoundActor]:
    async def find(registry: Registry) -> list[FoundActor]:
        return [
            FoundActor(each.id, each.label, each.state, *pid_and_node(each), await registry.inspect(each.id))
            for each in await registry.summarize()
            if matches(query, each.label, each.id)
        ]

    return [each for found in (await ask_all(registries, find, PROCESS_SECONDS)).values() for each in found]


async def count_in_processes(registries: list[Registry], ids: list[str]) -> list[int]:
    counts = await ask_all(registries, lambda each: each.count_unanswered(ids), PROCESS_SECONDS)
    return [sum(each[index] for each in counts.values()) for index in range(len(ids))]
