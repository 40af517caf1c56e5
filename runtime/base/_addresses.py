"""Which of this machine's addresses a process should listen on."""

import socket
from contextlib import suppress

import trio

from actors.wire import parse_url, split_urls

LOOPBACK = "127.0.0.1"


async def host_facing(address: str) -> str:
    """Return this machine's address on the route to the first of the heads at `address` that has one."""
    *others, last = split_urls(address)
    for url in others:
        with suppress(OSError):  # The name of a head that is down may not resolve.
            return await _host_facing(url)
    return await _host_facing(last)


async def _host_facing(url: str) -> str:
    """Connecting a UDP socket sends nothing."""
    family, _, _, _, place = (await trio.socket.getaddrinfo(*parse_url(url), type=socket.SOCK_DGRAM))[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])
