"""Actors that serve ASGI apps."""

from contextlib import asynccontextmanager
from pathlib import Path

import trio
from fastapi import BackgroundTasks, FastAPI, Request
from fastapi.responses import StreamingResponse

import runtime
from tests.runtime.ingress.cast import Traced


class Site(Traced, concurrency=8):
    def __init__(self, journal: Path):
        super().__init__()
        self._journal = journal

    @asynccontextmanager
    async def _noting(self, who):
        with self._journal.open("a") as file:
            print(who, "up", file=file, flush=True)
            yield
            print(who, "down", file=file)

    def lifespan(self):
        return self._noting("actor")

    @runtime.asgi
    def app(self):
        @asynccontextmanager
        async def lifespan(app):
            async with self._noting("app"):
                yield {"greeting": "hello"}

        app = FastAPI(lifespan=lifespan)
        released = trio.Event()

        @app.middleware("http")
        async def stamp(request, call_next):
            response = await call_next(request)
            response.headers["X-Stamp"] = "stamped"
            return response

        @app.get("/greet/{name}")
        def greet(name: str, request: Request, times: int = 1):
            return {
                "text": f"{request.state.greeting} {name}" * times,
                "url": str(request.url_for("greet", name="x")),
                "id": runtime.current_request().id,
            }

        @app.put("/size")
        async def size(request: Request):
            return len(await request.body())

        @app.get("/fail")
        async def fail():
            raise ValueError("password=hunter2")

        @app.get("/stream")
        async def stream(tag: str):
            async def lines():
                with self.tracing(tag):
                    yield "first\n"
                    await trio.sleep_forever()

            return StreamingResponse(lines())

        @app.post("/later")
        async def later(tasks: BackgroundTasks):
            async def finish():
                await released.wait()
                self._trace.append("later done")

            tasks.add_task(finish)

        @app.post("/release")
        async def release():
            released.set()

        return app


class Broken(Traced):
    @runtime.asgi
    def app(self):
        @asynccontextmanager
        async def lifespan(app):
            raise OSError("no database")
            yield

        return FastAPI(lifespan=lifespan)
