"""A bare echo between two processes, over each way that a link could carry its frames.

`python -m tests.benchmarks.transports [SECONDS]`. The ways take short turns, as the machine's speed drifts.
"""

import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from functools import partial

import trio
import trio_websocket

import actors
from actors._transport.frames import Frames
from actors._transport.framing import ConnectionBroken
from tests.benchmarks.counts import TurnCounter
from tests.benchmarks.timing import time_calls

_MESSAGE = bytes(64)
_ROUNDS = 20


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return socket.create_connection(listener.getsockname()), listener.accept()[0]


def stream_of(sock):
    return trio.SocketStream(trio.socket.from_stdlib_socket(sock))


async def dial_library(nursery, stream):
    connection = await trio_websocket.wrap_client_stream(nursery, stream, "localhost", "/")

    async def call():
        await connection.send_message(_MESSAGE)
        return await connection.get_message()

    return call


async def serve_library(nursery, stream):
    connection = await (await trio_websocket.wrap_server_stream(nursery, stream)).accept()
    while True:
        await connection.send_message(await connection.get_message())


async def dial_frames(nursery, stream):
    frames, waiting = Frames(stream, we_dialled=True), trio.lowlevel.ParkingLot()
    nursery.start_soon(frames.pump, lambda: frames.messages and waiting.unpark(), None)

    async def call():
        frames.put(_MESSAGE)
        await waiting.park()
        return frames.messages.popleft()

    return call


async def serve_frames(nursery, stream):
    frames = Frames(stream, we_dialled=False)
    await frames.pump(lambda: frames.messages and frames.put(frames.messages.popleft()), None)


WAYS = {
    "trio-websocket over TCP": (tcp_pair, dial_library, serve_library),
    "our frames over TCP": (tcp_pair, dial_frames, serve_frames),
    "our frames over a Unix socket": (socket.socketpair, dial_frames, serve_frames),
}


async def serve(way, fd):
    try:
        async with actors.open_background() as nursery:
            await WAYS[way][2](nursery, stream_of(socket.socket(fileno=fd)))
    except (ConnectionBroken, trio_websocket.ConnectionClosed):
        pass


async def measure(seconds):
    """For each way, the p50 in microseconds and the caller's scheduler turns for each echo."""
    calls, durations, turns = {}, defaultdict(list), defaultdict(int)
    async with AsyncExitStack() as stack:
        servers = await stack.enter_async_context(trio.open_nursery())
        for way, (make_pair, dial, _) in WAYS.items():
            near, far = make_pair()
            with far:
                command = [sys.executable, "-m", __spec__.name, way, str(far.fileno())]
                await servers.start(
                    partial(trio.run_process, command, stdin=subprocess.DEVNULL, pass_fds=[far.fileno()])
                )
            stream = await stack.enter_async_context(stream_of(near))
            calls[way] = await dial(await stack.enter_async_context(actors.open_background()), stream)
            await time_calls(calls[way], _MESSAGE, seconds / _ROUNDS)
        for way, call in [*calls.items()] * _ROUNDS:
            with TurnCounter() as counter:
                await time_calls(call, _MESSAGE, 0)
            turns[way] += counter.turns / _ROUNDS
            durations[way] += await time_calls(call, _MESSAGE, seconds / _ROUNDS)
    return {way: (1e6 * statistics.median(durations[way]), turns[way]) for way in WAYS}


if __name__ == "__main__":
    match sys.argv[1:]:
        case [way, fd]:
            trio.run(serve, way, int(fd))
        case arguments:
            print("| A bare echo | p50, µs | The caller's turns |\n|---|---|---|")
            for way, (p50, turns) in trio.run(measure, float(*arguments or [4])).items():
                print(f"| {way} | {p50:.0f} | {turns:.1f} |")
