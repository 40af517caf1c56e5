"""What a browser is told about calling a route from another origin."""

import pytest
from starlette.middleware.cors import CORSMiddleware

import actors
import runtime
from tests.runtime.ingress.cast import Shop
from tests.runtime.ingress.support import client_for, serving

PAGE, STRANGER = "https://page.example", "https://stranger.example"
ALLOW = "access-control-allow-origin"


class AnyMethod(actors.Actor, concurrency=4):
    """Like a Django view, its app runs for every method."""

    def __init__(self):
        self._paths = []

    @runtime.asgi
    def app(self):
        return self._view

    async def _view(self, scope, receive, send):
        assert scope["type"] == "http"
        self._paths.append(f"{scope['path']}?{scope['query_string'].decode()}")
        await send({"type": "http.response.start", "status": 200, "headers": [(b"x-secret", b"gold")]})
        await send({"type": "http.response.body", "body": " ".join(self._paths).encode()})


class OwnMiddleware(AnyMethod):
    @runtime.asgi
    def app(self):
        return CORSMiddleware(self._view, allow_origins=[PAGE], allow_methods=["*"], allow_headers=["*"])


@pytest.fixture(scope="module")
def http(shared_cluster):
    guarded = {"bearer_token": "sesame"}
    with (
        serving(
            shared_cluster,
            (Shop, {"route": "/shop", "cors_origins": ["HTTPS://Page.example:443/"], **guarded}),
            (OwnMiddleware, {"name": "open", "route": "/open", "cors_origins": "*"}),
            (OwnMiddleware, {"route": "/own", **guarded}),
            (AnyMethod, {"route": "/view", **guarded}),
        ) as status,
        client_for(status.http_url) as client,
    ):
        yield client


def preflight(http, path, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    return http.options(path, headers={"Origin": origin, **asked})


@pytest.mark.parametrize(
    ("path", "origin", "status", "allowed"),
    [
        ("/shop/add", PAGE, 200, PAGE),
        ("/shop/add", STRANGER, 403, None),
        ("/shop/add", f"{PAGE}.stranger.example", 403, None),
        ("/open/x", STRANGER, 200, "*"),
        ("/own/x", PAGE, 200, PAGE),
        ("/own/x", STRANGER, 400, None),
        ("/view/x", PAGE, 403, None),
    ],
)
def test_a_preflight_needs_no_token(http, path, origin, status, allowed):
    reply = preflight(http, path, origin)
    assert (reply.status_code, reply.headers.get(ALLOW)) == (status, allowed)
    if allowed:
        assert "POST" in reply.headers["access-control-allow-methods"]
        assert reply.headers["access-control-allow-headers"] == "authorization"


@pytest.mark.parametrize(
    ("method", "path", "body", "token", "status"),
    [
        ("POST", "/shop/add", {"a": 1}, "sesame", 200),
        ("POST", "/shop/tick", {"count": 2}, "sesame", 200),
        ("GET", "/shop/openapi.json", None, "sesame", 200),
        ("POST", "/shop/add", {"a": 1}, "wrong", 401),
        ("POST", "/shop/missing", None, "sesame", 404),
        ("GET", "/shop/add", None, "sesame", 405),
        ("POST", "/shop/add", {"a": "x"}, "sesame", 422),
        ("POST", "/shop/fail", {"how": "raise"}, "sesame", 500),
    ],
)
def test_only_a_listed_origin_may_read_a_reply_or_an_error(http, method, path, body, token, status):
    for origin, allowed in (STRANGER, None), (PAGE, PAGE):
        headers = {"Origin": origin, "Authorization": f"Bearer {token}"}
        reply = http.request(method, path, json=body, headers=headers)
        assert (reply.status_code, reply.headers.get(ALLOW), reply.headers["vary"]) == (
            status,
            allowed,
            "Origin",
        )
    assert "X-Request-Id" in reply.headers["access-control-expose-headers"]


def test_an_apps_own_header_is_replaced_and_not_repeated(http):
    reply = http.get("/open/x", headers={"Origin": PAGE})
    assert reply.headers.get_list(ALLOW) == ["*"]
    assert "access-control-allow-credentials" not in reply.headers


def test_a_preflight_is_no_way_around_the_token(http):
    reply = preflight(http, "/view/delete?all=1", PAGE)
    assert (reply.content, reply.headers.get("x-secret")) == (b"", None)
    assert http.options("/view/delete", headers={"Origin": PAGE}).status_code == 401
    assert "delete" not in http.get("/view/seen", headers={"Authorization": "Bearer sesame"}).text
