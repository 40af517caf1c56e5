"""Actors whose apps hold sockets and take uploads. They use AnyIO, so that they run on either loop."""

import asyncio
import os
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.requests import ClientDisconnect

import actors
import runtime

MEGABYTE = 1024**2


class Live(actors.Actor):
    """It has one turn, and notes its events in a file, which outlives it."""

    def __init__(self, journal: Path, label: str = "old"):
        self._journal, self._label = journal, label
        self._counts = {"sent": 0, "received": 0}

    def _note(self, entry):
        with self._journal.open("a") as file:
            print(entry, file=file)

    @runtime.asgi
    def app(self):
        @asynccontextmanager
        async def lifespan(app):
            yield
            self._note(f"{self._label} shut down")

        app, gate = FastAPI(lifespan=lifespan), anyio.Event()

        @app.get("/state")
        async def state():
            return {"label": self._label, "pid": os.getpid(), **self._counts}

        @app.post("/open")
        async def open_gate():
            nonlocal gate
            gate, opened = anyio.Event(), gate
            opened.set()

        @app.post("/hang")
        async def hang(tag: str):
            try:
                self._note(f"{tag} started")
                await anyio.sleep_forever()
            except anyio.get_cancelled_exc_class():
                self._note(f"{tag} cancelled")
                raise

        @app.post("/upload")
        async def upload(request: Request, tag: str = "upload"):
            size = 0
            self._note(f"{tag} started")
            try:
                async for chunk in request.stream():
                    size += len(chunk)
            except ClientDisconnect:
                self._note(f"{tag} disconnected")
            return size

        @app.get("/download")
        async def download():
            async def pieces():
                for self._counts["sent"] in range(1, 101):
                    yield bytes(MEGABYTE)

            return StreamingResponse(pieces())

        @app.get("/feed")
        async def feed():
            async def events():
                while True:
                    yield "data: tick\n\n"
                    await anyio.sleep(0.05)

            return StreamingResponse(events(), media_type="text/event-stream")

        @app.websocket("/echo")
        async def echo(websocket: WebSocket, tag: str = "echo"):
            await websocket.accept()
            try:
                while True:
                    text = await websocket.receive_text()
                    seen = {"key": actors.current_key(), "token": websocket.headers.get("authorization")}
                    await websocket.send_json(
                        {"text": text, "label": self._label, "pid": os.getpid(), **seen}
                    )
            except WebSocketDisconnect as departure:
                code = departure.code
                # For a send that fails, Starlette says 1006 under any server. The real code is yet to come.
                while websocket.client_state.name == "CONNECTED":
                    code = (await websocket.receive()).get("code")
                await anyio.sleep(0.001)
                self._note(f"{tag} closed with {code}")

        @app.websocket("/push")
        async def push(websocket: WebSocket, tag: str = "push"):
            opened = gate
            await websocket.accept()
            try:
                await opened.wait()
                await websocket.send_text("news")
            finally:
                self._note(f"{tag} ended")

        @app.websocket("/flood")
        async def flood(websocket: WebSocket):
            await websocket.accept()
            for self._counts["sent"] in range(1, 101):
                await websocket.send_bytes(bytes(MEGABYTE))
            await websocket.close()

        @app.websocket("/sink")
        async def sink(websocket: WebSocket):
            opened = gate
            await websocket.accept()
            await opened.wait()
            async for _ in websocket.iter_bytes():
                self._counts["received"] += 1

        @app.websocket("/undecided")
        async def undecided(websocket: WebSocket):
            await anyio.sleep_forever()

        @app.websocket("/overloaded")
        async def overloaded_socket(websocket: WebSocket):
            raise actors.Overloaded("the model is full")

        @app.get("/overloaded")
        async def overloaded(in_group: bool = False):
            error = actors.Overloaded("the model is full")
            raise ExceptionGroup("tasks", [error, error]) if in_group else error

        @app.get("/needs-asyncio")
        async def needs_asyncio():
            await asyncio.sleep(0.001)

        async def handle_overload(scope, receive, send):
            try:
                raise actors.Overloaded("the model is full")
            except actors.Overloaded:
                await PlainTextResponse("my own page", 500)(scope, receive, send)

        app.mount("/handled", handle_overload)
        return app


class LiveOnAsyncio(Live, loop="asyncio"):
    pass


class StartsOnAsyncio(actors.Actor):
    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            await receive()
            await asyncio.sleep(0.001)

        return app


class DjangoOnTrio(actors.Actor):
    @runtime.asgi
    def app(self):
        from django.core.handlers.asgi import ASGIHandler

        return ASGIHandler.__new__(ASGIHandler)


class Wsgi(actors.Actor):
    @runtime.asgi
    def app(self):
        return lambda environ, start_response: []


class RoutesInItsBody(actors.Actor):
    api = FastAPI()

    @api.get("/hello")
    async def hello(self):
        return "hello"

    @runtime.asgi
    def app(self):
        return self.api
