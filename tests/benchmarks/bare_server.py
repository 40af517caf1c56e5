"""A server that does only what ours cannot avoid. `serving_floors` measures it with the usual clients.

A front process reads HTTP and gRPC on uvloop, as an ingress does. It passes each request to a second process,
which runs Trio, as a replica does. There are no routes, limits, retries, metrics or logs.
"""

import asyncio
import os
import sqlite3
import sys
from collections import deque
from functools import partial

import httptools
import msgpack
import trio
import uvloop

from tests.benchmarks.transports import stream_of, tcp_pair


def count_on_disk(database, paths):
    """Add one to each path's count, with one sync for all of them."""
    add = "INSERT INTO counts VALUES (?, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count"
    with database:
        return [database.execute(add, [path]).fetchone()[0] for path in paths]


async def answer_front(sock, folder):
    database = sqlite3.connect(f"{folder}/counts")
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE counts (path PRIMARY KEY, count)"
    )
    unpacker = msgpack.Unpacker()
    async with stream_of(sock) as stream:
        fd = stream.socket.fileno()
        while await trio.lowlevel.wait_readable(fd) or (data := os.read(fd, 65536)):
            unpacker.feed(data)
            requests = list(unpacker)
            counts = iter(count_on_disk(database, [path for path, _ in requests if path.endswith(b"/add")]))
            replies = (next(counts) if path.endswith(b"/add") else len(body) for path, body in requests)
            os.write(fd, b"".join(map(msgpack.packb, replies)))


class Hop(asyncio.Protocol):
    """The connection to the second process, whose replies come in the order of the requests."""

    def connection_made(self, transport):
        self.transport, self.waiting, self.unpacker = transport, deque(), msgpack.Unpacker()
        self.unsent = []

    def call(self, path, body, on_reply):
        self.waiting.append(on_reply)
        self.unsent.append(msgpack.packb([path, body]))
        if len(self.waiting) == 1:
            self.flush()
        elif len(self.unsent) == 1:
            asyncio.get_running_loop().call_soon(self.flush)

    def flush(self):
        self.transport.write(b"".join(self.unsent))
        self.unsent.clear()

    def data_received(self, data):
        self.unpacker.feed(data)
        for reply in self.unpacker:
            self.waiting.popleft()(reply)


class Http(asyncio.Protocol):
    def __init__(self, hop):
        self.hop, self.body, self.parser = hop, b"", httptools.HttpRequestParser(self)
        self.data_received = self.parser.feed_data

    def connection_made(self, transport):
        self.transport = transport

    def on_url(self, url):
        self.path, self.body = url, b""

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.hop.call(self.path, self.body, self.reply)

    def reply(self, number):
        body = b"%d" % number
        if not self.transport.is_closing():
            head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d" % len(body)
            self.transport.write(head + b"\r\n\r\n" + body)


async def serve(sock):
    """Print the HTTP port and the gRPC port, and serve until stdin closes."""
    import grpc  # It starts threads, so it must come after the fork.

    from tests.benchmarks import echo_proto

    class Echo:
        async def Size(self, payload, context):
            hop.call(b"", payload.value, (size := loop.create_future()).set_result)
            return echo_proto.Size(value=await size)

    loop = asyncio.get_running_loop()
    _, hop = await loop.create_connection(Hop, sock=sock)
    http = await loop.create_server(partial(Http, hop), "127.0.0.1", 0)
    echo_proto.add_to_server(Echo(), server := grpc.aio.server())
    print(http.sockets[0].getsockname()[1], server.add_insecure_port("127.0.0.1:0"), flush=True)
    await server.start()
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(0)
    hop.transport.close()


if __name__ == "__main__":
    near, far = tcp_pair()
    if not (pid := os.fork()):
        near.close()
        trio.run(answer_front, far, sys.argv[1])
        os._exit(0)
    far.close()
    uvloop.run(serve(near))
    os.waitpid(pid, 0)
