"""Putting one question to many processes, of which some may be stuck or gone."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import trio

import actors
from actors.wire import REGISTRY, Address, Endpoint, Registry, Service, open_nursery

K = TypeVar("K")
T = TypeVar("T")

OBSERVER = "observer"

PROCESS_SECONDS = 2.0
"""How long a process has to answer."""
NODE_SECONDS = PROCESS_SECONDS + 4.0
"""How long a node has to answer for its workers."""


def registry_at(endpoint: Endpoint, address: Address) -> Registry:
    return endpoint.service(Registry, Service(address, REGISTRY))


async def ask_all(subjects: Iterable[K], question: Callable[[K], Awaitable[T]], seconds: float) -> dict[K, T]:
    """The answers that came in time."""
    answers: dict[K, T] = {}

    async def ask(subject: K) -> None:
        with suppress(actors.ActorDied, actors.ActorUnreachable), trio.move_on_after(seconds):
            answers[subject] = await question(subject)

    async with open_nursery() as nursery:
        for subject in subjects:
            nursery.start_soon(ask, subject)
    return answers
