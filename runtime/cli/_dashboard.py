"""`runtime dashboard`."""

import os
import sys

import click

from actors.wire import parse_url
from runtime.cli._connecting import with_session
from runtime.cli._output import examples, say
from runtime.client.session._session import ClusterSession
from runtime.services._observing import TICKET_SECONDS, DashboardService


@click.command(epilog=examples("runtime dashboard", "runtime dashboard --no-browser # on a server"))
@click.option("--no-browser", is_flag=True, help="Only print the link.")
@with_session
async def dashboard(session: ClusterSession, no_browser: bool) -> None:
    """Print a link that signs in to the dashboard, and open it in a browser."""
    service = DashboardService.at(session.endpoint, session.head)
    leader = await session.endpoint.identify(session.head.url)
    sign_in = await service.admit(parse_url(leader.url)[0])
    # The ticket goes after the #, because a browser never sends that part to a server.
    link = f"{sign_in.url}/#ticket={sign_in.ticket}"
    say(link)
    say(f"The link works once, within {TICKET_SECONDS / 60:g} minutes.", error=True)
    if not no_browser and _has_browser():
        _open_in_browser(link)


def _has_browser() -> bool:
    """Check for a screen. Without one Python would pick a text browser, which cannot show the page."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


def _open_in_browser(link: str) -> None:
    # A separate process opens the link, because some browsers do not return until they are closed.
    environment = {name: value for name, value in os.environ.items() if name != "RUNTIME_TOKEN"}
    command = [sys.executable, "-I", "-m", "webbrowser", "-t", link]
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
    os.posix_spawn(sys.executable, command, environment, file_actions=quiet, setpgroup=0)
