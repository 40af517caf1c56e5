"""What the dashboard answers at each path. Every request is authorized here."""

import dataclasses
import json
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.resources import files
from typing import NamedTuple
from urllib.parse import parse_qsl

import trio

import actors
from actors.wire import NoLeader
from runtime.head.dashboard._auth import Credential, DashboardAuth, Refused, Request
from runtime.head.dashboard._http import Response
from runtime.head.dashboard._views import Query, Views
from runtime.head.observe._collector import CONTENT_TYPE

logger = logging.getLogger("runtime")

_ANSWER_SECONDS = 25.0
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class _Route(NamedTuple):
    needs: Credential
    handle: Callable[[Query], Awaitable[Response]]
    methods: tuple[str, ...] = ("GET", "HEAD")


class Routes:
    def __init__(self, auth: DashboardAuth, views: Views) -> None:
        self.auth = auth
        self._views = views
        # The static files need no credential, because they hold nothing about this cluster.
        self._routes = {
            "/" + file.name.removesuffix("index.html"): _Route("none", partial(self._send_file, file.name))
            for file in (files(__package__) / "static").iterdir()
        }
        self._routes["/metrics"] = _Route("token", self._send_metrics)
        self._routes["/api/key"] = _Route("ticket", self._send_key, ("POST",))
        for view in views.cluster, views.tree, views.events, views.logs, views.job_output, views.keys:
            self._routes[f"/api/{view.__name__}"] = _Route("key", partial(_send_json, view))

    async def answer(self, request: Request) -> Response:
        path, _, query = request.target.partition("?")
        route = self._routes.get(path)
        try:
            needs = route.needs if route and request.method in route.methods else "none"
            self.auth.check(request, needs, time.time())
            if route is None:
                return _refusal(404, "There is no such page.")
            if request.method not in route.methods:
                return _refusal(405, "The dashboard only reads.", ("Allow", ", ".join(route.methods)))
            with trio.fail_after(_ANSWER_SECONDS):
                if route.needs in ("key", "token"):
                    await self._views.find_leader()
                return await route.handle(dict(parse_qsl(query)))
        except Refused as refusal:
            challenge = [("WWW-Authenticate", "Bearer")] if refusal.status == 401 else []
            return _refusal(refusal.status, str(refusal), *challenge)
        except NoLeader as error:
            return _refusal(503, f"No head leads the cluster: {error.reason}.")
        except (trio.TooSlowError, actors.ActorDied, actors.ActorUnreachable):
            return _refusal(503, "The cluster did not answer in time.")
        except Exception:
            logger.exception("the dashboard failed to answer %r", path)
            return _refusal(500, "The dashboard failed; `runtime logs head` has the traceback.")

    async def _send_key(self, query: Query) -> Response:
        return Response(200, self.auth.issue_key(time.time()).encode())

    async def _send_metrics(self, query: Query) -> Response:
        return Response(200, await self._views.metrics(), CONTENT_TYPE)

    async def _send_file(self, name: str, query: Query) -> Response:
        content = (files(__package__) / "static" / name).read_bytes()
        content_type = f"{_TYPES[name.rpartition('.')[2]]}; charset=utf-8"
        # When its own head stops answering, the page loads the others' icons to find one that is up.
        others = tuple(self._views.other_dashboards())
        return Response(200, content, content_type, image_sources=others, is_public=name == "icon.svg")


async def _send_json(view: Callable[[Query], Awaitable[object]], query: Query) -> Response:
    text = json.dumps(await view(query), default=dataclasses.asdict)
    return Response(200, text.encode(), "application/json")


def _refusal(status: int, reason: str, *headers: tuple[str, str]) -> Response:
    return Response(status, f"{reason}\n".encode(), headers=headers)
