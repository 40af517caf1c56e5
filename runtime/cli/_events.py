"""`runtime events`."""

import dataclasses
import json

import click

from runtime.base._text import first_line
from runtime.base._waiting import first_of, persistently
from runtime.cli._help import examples
from runtime.cli._options import (
    address_option,
    follow_option,
    json_option,
    lines_option,
)
from runtime.cli._output import say, say_json, show_time
from runtime.cli._signals import run, wait_for_signal
from runtime.client._connect import connect
from runtime.client.session._session import current_session
from runtime.services._observing import EVENTS_KEPT, Event, EventLogService


@click.command(epilog=examples("runtime events --lines 20", "runtime events --follow --json"))
@follow_option
@lines_option
@json_option
@address_option
def events(follow: bool, lines: int | None, as_json: bool, address: str | None) -> None:
    """Show what has happened: nodes, deaths, restarts, rollouts, scaling and jobs."""
    run(_events, follow, EVENTS_KEPT if lines is None else lines, as_json, address)


async def _events(follow: bool, count: int, as_json: bool, address: str | None) -> None:
    def show(found: list[Event]) -> None:
        for each in found:
            say(json.dumps(dataclasses.asdict(each)) if as_json else _describe(each))

    async def keep_following(after: int) -> None:
        while True:
            found = await persistently(log.read, after, True)
            show(found)
            after = found[-1].number

    async with connect(address):
        session = current_session()
        log = EventLogService.at(session.endpoint, session.head)
        kept = await log.read(0, False)
        wanted = kept[max(0, len(kept) - count) :]
        if as_json and not follow:
            say_json(wanted)
        else:
            show(wanted)
        if follow:
            await first_of(lambda: keep_following(kept[-1].number if kept else 0), wait_for_signal)


def _describe(event: Event) -> str:
    return f"{show_time(event.time)}  {event.level:7}  {event.kind:10}  {first_line(event.text)}"
