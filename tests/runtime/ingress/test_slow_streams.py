"""As under uvicorn, `send` does not suspend an app that waits between its chunks.

Starlette cancels a stream when its client leaves. If that lands in `send`, the stream's generator stays open.
"""

import asyncio

import actors
import runtime
from tests.runtime.ingress.support import async_client_for


async def app(scope, receive, send):
    if scope["type"] == "http":
        await send({"type": "http.response.start", "status": 200})
        suspensions = []
        for _ in range(10):
            await asyncio.sleep(0.005)
            marker = asyncio.get_running_loop().call_soon(suspensions.append, "x")
            await send({"type": "http.response.body", "body": b".", "more_body": True})
            marker.cancel()
        await send({"type": "http.response.body", "body": "".join(suspensions).encode()})


class Ticker(actors.Actor, loop="asyncio"):
    @runtime.asgi
    def serve(self):
        return app


async def test_send_does_not_suspend_a_slow_stream(cluster):
    await cluster.deploy(Ticker, route="/ticks")
    async with async_client_for(cluster.http_url) as http:
        assert (await http.get("/ticks/")).text == "." * 10
