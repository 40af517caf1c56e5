"""The byte streams on which links run: TCP, or the in-memory network in tests."""

import socket
from copy import copy
from typing import Protocol
from urllib.parse import urlsplit

import trio

from actors._base.forks import close_in_children
from actors._base.nurseries import raise_ungrouped


class Network(Protocol):
    async def listen(self, host: str, port: int) -> tuple[trio.abc.Listener[trio.abc.Stream], str]:
        """Return the listener and the URL at which others can reach it. Port 0 picks a free one."""

    async def connect(self, url: str) -> trio.abc.Stream:
        """Connect or raise OSError. ConnectionRefusedError means that the host is up and nothing listens."""


class TcpNetwork:
    async def listen(self, host: str, port: int) -> tuple[trio.abc.Listener[trio.abc.Stream], str]:
        await trio.lowlevel.checkpoint()
        listening = listening_socket(host, port)
        url = format_url("ws", host, listening.getsockname()[1])
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
        close_in_children(listener.socket)
        return listener, url

    async def connect(self, url: str) -> trio.abc.Stream:
        try:
            stream = await trio.open_tcp_stream(*parse_url(url))
        except OSError as error:
            raise _first_cause(error) from None
        except BaseExceptionGroup as group:
            # Trio connects inside a nursery, and a caller's `except trio.Cancelled` would miss the group.
            raise_ungrouped(group)
        close_in_children(stream.socket)
        return stream


def _first_cause(error: OSError) -> OSError:
    """Return a copy, because raising the cause itself would make a cycle of garbage with `error`."""
    causes = getattr(error.__cause__, "exceptions", [error.__cause__])
    for cause in filter(None, causes):
        cause.__traceback__ = None  # Trio's frame in it holds the list of causes, which is another cycle.
    return copy(causes[0] if isinstance(causes[0], OSError) else error)


def listening_socket(host: str, port: int) -> socket.socket:
    """Open a TCP socket that listens at `host` and `port`."""
    found = socket.getaddrinfo(host or None, 0, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    # Prefer IPv4 for a name that has both kinds of address, as "localhost" often does.
    family, _, _, _, (address, _, *scope) = min(found, key=lambda each: each[0] != socket.AF_INET)
    return socket.create_server((address, port, *scope), family=family, backlog=4096)


def format_url(scheme: str, host: str, port: int) -> str:
    if host in ("0.0.0.0", "::"):
        # We cannot find our own IP address without contacting another machine, so give out our name.
        host = socket.gethostname()
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def parse_url(url: str) -> tuple[str, int]:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("ws", "wss") and parts.hostname and parts.port:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ValueError(f"{url!r} is not an address; write it as ws://HOST:PORT, or with TLS wss://HOST:PORT")


def split_urls(text: str) -> list[str]:
    """Check and split an address that may be a list with commas."""
    urls = [each.strip() for each in text.split(",")]
    for url in urls:
        parse_url(url)
    if len({urlsplit(url).scheme for url in urls}) > 1:
        raise ValueError(f"{text!r} mixes ws:// and wss://; all of a cluster's heads use the same one")
    return urls
