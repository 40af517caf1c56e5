"""Connections that never get as far as a request. The server runs here, so that its timer can be short."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import pytest

from runtime import Settings
from runtime.ingress import _protocol, _uvicorn
from runtime.ingress._budget import BodyBudget

IDLE_SECONDS = 0.2
UNFINISHED = b"GET / HTTP/1.1\r\nHost: x\r\n"


async def answer_slowly(exchange):
    await asyncio.sleep(IDLE_SECONDS * 1.5)
    exchange.begin(None)
    await exchange.reply(200, b"text/plain", b"%b done" % b",".join(dict(exchange.headers)))
    exchange.connection.tasks.discard(asyncio.current_task())


@asynccontextmanager
async def open_connection(budget=None, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = _uvicorn.HttpServer(
            answer_slowly, answer_slowly, listener, Settings(**settings), budget=budget
        )
        async with asyncio.timeout(20), asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve_until_stopped())
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            try:
                yield reader, writer
            finally:
                writer.close()
                server.stop()


@pytest.mark.parametrize(
    ("request_first", "rest"),
    [(b"", b""), (b"", UNFINISHED), (UNFINISHED + b"\r\n", UNFINISHED)],
    ids=["silent", "unfinished", "unfinished after a slow request"],
)
def test_a_connection_without_a_request_is_closed(request_first, rest):
    async def main():
        async with open_connection(keep_alive_timeout=IDLE_SECONDS) as (reader, writer):
            if request_first:
                writer.write(request_first)
                await reader.readuntil(b"done")
            writer.write(rest)
            with suppress(ConnectionResetError):
                assert await reader.read() == b""

    asyncio.run(main())


def test_a_trailer_does_not_become_a_header():
    async def main():
        async with open_connection() as (reader, writer):
            writer.write(UNFINISHED + b"Transfer-Encoding: chunked\r\n\r\n0\r\nAuthorization: x\r\n\r\n")
            assert (await reader.readuntil(b"done")).endswith(b"\r\nhost,transfer-encoding done")

    asyncio.run(main())


def test_a_server_with_no_requests_still_drops_stalled_clients_when_the_node_is_short():
    class Stalled(asyncio.Event):
        drop = asyncio.Event.set

        def stalled_since(self):
            return 0.0

    async def main():
        (budget := BodyBudget(1)).add_upload(client := Stalled(), 2**30 + 1)
        async with open_connection(budget):
            await client.wait()
        assert budget.make_room(0)

    asyncio.run(main())


def test_endless_headers_are_refused(monkeypatch):
    monkeypatch.setattr(_protocol, "_MAX_HEADER_BYTES", 100)

    async def main():
        async with open_connection() as (reader, writer):
            writer.write(UNFINISHED + b"Cookie: " + b"a" * 100)
            assert (await reader.read()).startswith(b"HTTP/1.1 400")

    asyncio.run(main())
