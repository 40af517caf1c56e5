"""The apps that run both under uvicorn and in a replica. They note their events under the header X-Case."""

import hashlib
import json
from collections import defaultdict
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
from fastapi import BackgroundTasks, Depends, FastAPI, Request, Response, WebSocket, WebSocketDisconnect
from fastapi.responses import JSONResponse, PlainTextResponse, StreamingResponse
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import ClientDisconnect
from starlette.routing import Route

import actors
import runtime

journals = defaultdict(list)
_case = ContextVar("case")


def note(entry):
    journals[_case.get()].append(entry)


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.005)


async def gate():
    """Wait until the client opens the gate."""
    note("at the gate")
    await until(lambda: "gate opened" in journals[_case.get()])


def start(status=200, *headers):
    return {"type": "http.response.start", "status": status, "headers": list(headers)}


def body(data=b"", more=False):
    return {"type": "http.response.body", "body": data, "more_body": more}


def length(count):
    return b"content-length", b"%d" % count


async def read(receive):
    """Note the body as a whole, since how it is split is up to the network."""
    data = b""
    while (event := await receive())["type"] == "http.request":
        note("first chunk") if not data and event["body"] else None
        data += event["body"]
        if not event["more_body"]:
            break
    note(f"{event['type']} after {len(data)} bytes, {hashlib.sha1(data).hexdigest()}")
    return data


def accept(**fields):
    return {"type": "websocket.accept", **fields}


def close(**fields):
    return {"type": "websocket.close", **fields}


def text(message):
    return {"type": "websocket.send", "text": message}


async def echo_messages(receive, send):
    while (event := await receive())["type"] == "websocket.receive":
        await send({**event, "type": "websocket.send"})
    note(event)


async def echo_chunks(receive, send):
    while (event := await receive())["type"] == "http.request":
        await send(body(event["body"], event["more_body"]))


async def note_event(receive, send):
    note(await receive())


async def read_body(receive, send):
    await read(receive)


async def wait_at_gate(receive, send):
    await gate()


async def fail(receive, send):
    raise ValueError("a bug")


OK = [start(200, length(2)), body(b"ok")]
_DENIAL = {"type": "websocket.http.response.start", "status": 418, "headers": [(b"x-why", b"tea")]}
_DENIAL_BODY = {"type": "websocket.http.response.body", "body": b"no"}

# Each step of a script is an event to send, or a function to await.
SCRIPTS = {
    "ok": [read_body, *OK],
    "unread": OK,
    "refuse": [start(401, length(0)), body()],
    "echo": [start(), echo_chunks],
    "chunks": [start(), body(b"a", True), body(b"", True), body(b"bc", True), body()],
    "own-chunking": [start(200, (b"Transfer-Encoding", b"chunked")), body(b"a", True), body(b"b")],
    "large": [start(200, length(3_000_000)), body(b"abc" * 1_000_000)],
    "headers": [
        start(299, (b"Set-Cookie", b"a"), (b"set-cookie", b"b"), (b"x", b"\xe9"), (b"y", b"")),
        body(),
    ],
    "close": [start(200, (b"connection", b"close")), body(b"bye")],
    "204": [start(204), body()],
    "204-body": [start(204), body(b"null")],
    "304-body": [start(304, length(4)), body(b"same")],
    "304-length": [start(304, length(4)), body()],
    "too-long": [start(200, length(1)), body(b"ab")],
    "too-short": [start(200, length(3)), body(b"ab")],
    "late-end": [start(200, length(2)), body(b"ok", True), body()],
    "unfinished": [start(), body(b"a", True)],
    "only-head": [start()],
    "fail-in-body": [start(), body(b"a", True), fail],
    "two-heads": [start(), start()],
    "after-end": [*OK, body(b"more")],
    "head-first": [start(), wait_at_gate, body(b"late")],
    "receive-after-reply": [*OK, note_event],
    "await-departure": [read_body, note_event, *OK],
    "stream-until-departure": [read_body, start(), body(b"a", True), note_event, body(b"b", True), body()],
    "silent": [],
    "fail": [fail],
    "body-first": [body(b"a")],
    "bad-header": [start(200, (b"x", b"a\r\nb")), body()],
    "ws-echo": [note_event, accept(), echo_messages],
    "ws-protocol": [note_event, accept(subprotocol="b", headers=[(b"x-room", b"1")]), echo_messages],
    "ws-close": [note_event, accept(), text("bye"), close(code=4001, reason="zoë"), note_event],
    "ws-plain-close": [note_event, accept(), close()],
    "ws-refuse": [note_event, close(), note_event],
    "ws-deny": [note_event, _DENIAL, {**_DENIAL_BODY, "more_body": True}, _DENIAL_BODY, note_event],
    "ws-return": [note_event, accept(), text("last")],
    "ws-fail": [note_event, accept(), fail],
    "ws-fail-early": [note_event, fail],
    "ws-silent": [],
    "ws-send-early": [note_event, text("a")],
    "ws-send-after-close": [note_event, accept(), close(), text("a")],
    "ws-send-after-departure": [note_event, accept(), note_event, text("a")],
    "ws-backlog": [note_event, accept(), wait_at_gate, note_event, note_event, note_event],
}


async def scripted(scope, receive, send):
    for step in SCRIPTS[scope["path"].split("/")[3]]:
        await (step(receive, send) if callable(step) else send(step))


def make_fastapi():
    app = FastAPI()

    async def session():
        try:
            yield
        finally:
            await anyio.sleep(0.001)
            note("session closed")

    @app.get("/who/")
    def who(request: Request):
        return [request.client.host, request.url.scheme, request.url_for("who").path, request.state.greeting]

    @app.post("/pay", dependencies=[Depends(session)])
    async def pay(request: Request, tasks: BackgroundTasks):
        note("debit")
        while not await request.is_disconnected():  # noqa: ASYNC110
            await anyio.sleep(0.005)
        await anyio.sleep(0.01)
        note("credit")
        tasks.add_task(note, "receipt")

    @app.post("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(gate)

    @app.post("/json")
    async def double(numbers: list[int]):
        return numbers * 2

    @app.delete("/null")
    async def null():
        return JSONResponse(None, status_code=204)

    @app.get("/same")
    async def same():
        return Response("same", status_code=304)

    @app.get("/fail")
    async def bug():
        raise ValueError("a bug")

    @app.websocket("/socket")
    async def socket(websocket: WebSocket):
        await websocket.accept()
        try:
            while True:
                await websocket.send_json([await websocket.receive_json()])
        except WebSocketDisconnect as departure:
            note([departure.code, departure.reason])

    return app


def make_starlette():
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = "1"
        return response

    async def upload(request):
        size = 0
        try:
            async for chunk in request.stream():
                note("first chunk") if chunk and not size else None
                size += len(chunk)
        except ClientDisconnect:
            note("client left")
        return PlainTextResponse(str(size))

    async def ticks(request):
        async def forever():
            try:
                yield "tick\n"
                await anyio.sleep_forever()
            finally:
                note("generator closed")

        return StreamingResponse(forever())

    routes = [Route("/upload", upload, methods=["POST"]), Route("/ticks", ticks)]
    return Starlette(routes=routes, middleware=[Middleware(BaseHTTPMiddleware, dispatch=stamp)])


def make(with_django=True):
    mounted = {"raw": scripted, "fastapi": make_fastapi(), "starlette": make_starlette()}
    if with_django:
        from tests.runtime.ingress.oracle import django_site

        mounted["django"] = django_site.make()

    @asynccontextmanager
    async def lifespan(app):
        yield {"greeting": "hello"}

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            return await Starlette(lifespan=lifespan)(scope, receive, send)
        name, case = scope["path"].split("/")[2], dict(scope["headers"]).get(b"x-case", b"").decode()
        _case.set(case)
        if name in ("journal", "open"):
            note("gate opened") if name == "open" else None
            return await PlainTextResponse(json.dumps(journals[case]))(scope, receive, send)
        seen = {**scope, "client": scope["client"][0], "server": scope["server"][0]}
        note({key: repr(value) for key, value in seen.items()})
        try:
            await mounted[name]({**scope, "root_path": f"{scope['root_path']}/{name}"}, receive, send)
        except BaseException as error:
            note("raised OSError" if isinstance(error, OSError) else f"raised {type(error).__name__}")
            raise
        finally:
            note("end")

    return app


class OnTrio(actors.Actor, concurrency=8):
    @runtime.asgi
    def app(self):
        return make(with_django=False)


class OnAsyncio(actors.Actor, concurrency=8, loop="asyncio"):
    @runtime.asgi
    def app(self):
        return make()
