"""Which of this machine's addresses a process should listen on."""

import socket

import trio

from actors.wire import parse_url

LOOPBACK = "127.0.0.1"


async def host_facing(url: str) -> str:
    """Return this machine's address on the route to `url`. Connecting a UDP socket sends nothing."""
    family, _, _, _, place = (await trio.socket.getaddrinfo(*parse_url(url), type=socket.SOCK_DGRAM))[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)
        return str(probe.getsockname()[0])
