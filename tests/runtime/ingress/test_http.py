import codecs
import json
import os
import secrets
import shutil
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import jsonschema
import openapi_spec_validator
import pytest

from tests.runtime.ingress.cast import Shop
from tests.runtime.ingress.support import client_for, data_of, ingress_log, on_cluster, serving, until

TOKEN = secrets.token_urlsafe()
AUTHORIZED = {"Authorization": f"Bearer {TOKEN}"}
ORDER = {
    "part": {"name": "é", "size": "large", "parts": [{"name": "bolt", "size": "small", "parts": []}]},
    "count": 2,
    "due": "2030-01-02T03:04:05",
    "speed": "fast",
    "place": [1.5, 2.0],
}


@pytest.fixture(scope="module")
def status(shared_cluster):
    with serving(
        shared_cluster,
        (Shop, {"route": "/shop"}),
        (Shop, {"name": "pair", "route": "/shop/pair", "replicas": 2, "bearer_token": TOKEN}),
        (Shop, {"name": "hasty", "route": "/hasty", "request_timeout": 1}),
        (Shop, {"name": "tiny", "route": "/tiny", "max_ongoing": 1, "max_queued": 0}),
    ) as status:
        yield status


@pytest.fixture(scope="module")
def http(status):
    with client_for(status.http_url) as client:
        yield client


@pytest.fixture
def curl(status):
    if not shutil.which("curl") and not os.environ.get("CI"):
        pytest.skip("curl is not installed")

    def run(path, *options):
        command = ["curl", "-q", "-sS", "--noproxy", "*", "-m", "30", *options, status.http_url + path]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def wait_traced(http, entry, route="/shop"):
    until(lambda: entry in http.post(f"{route}/trace").json())


def test_every_node_serves_every_route(status):
    for node in status.nodes:
        with client_for(node.http_url) as http:
            reply = http.post("/shop/order", json={"order": ORDER})
            assert (reply.json(), reply.headers["content-type"]) == (ORDER, "application/json")


@pytest.mark.parametrize(
    ("body", "content_type"),
    [
        (codecs.BOM_UTF8 + b'{"a": 2}', "application/json"),
        ('{"a": 2}'.encode("utf-16"), "application/json; charset=utf-16"),
        (b'{"a": 2}\r\n', "application/json;charset=UTF-8"),
        (b'{"a": 2.0}', "text/plain"),
    ],
)
def test_json_as_clients_send_it(http, body, content_type):
    assert http.post("/shop/add", content=body, headers={"Content-Type": content_type}).json() == 3


@pytest.mark.parametrize("charset", ["ISO-8859-1", '"windows-1252"'])
def test_a_declared_charset_is_followed(http, charset):
    headers = {"Content-Type": f"application/json; charset={charset}"}
    assert http.post("/shop/shout", content='"café"'.encode("latin-1"), headers=headers).json() == "CAFÉ"


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("add", '{"a": "1"}', "a"),
        ("add", "", "a"),
        ("add", '{"a": 1, "c": 1}', "c"),
        ("fail", '{"how": "", "return_code": "x"}', "return_code"),
        (
            "order",
            '{"order": {"count": 1, "part": {"name": "x", "parts": [{}]}}}',
            "order.part.parts[0].name",
        ),
        ("shout", "5", "texts"),
        ("tick", '{"count": null}', "count"),
        ("add", '{"a": ', None),
        ("add", "[1]", None),
    ],
)
def test_a_bad_body_is_422_and_names_the_field(http, path, body, field):
    reply = http.post(f"/shop/{path}", content=body)
    assert (reply.status_code, reply.json().get("field")) == (422, field)


def test_the_body_of_a_batched_method_is_the_item(http):
    assert http.post("/shop/shout", json="hi").json() == "HI"
    assert http.post("/shop/shout", json="").status_code == 400


@pytest.mark.parametrize("size", [0, 3, 3_000_000])
def test_bytes_are_raw_both_ways(http, size):
    data = os.urandom(size)
    reply = http.post("/shop/reverse", content=data)
    assert (reply.content, reply.headers["content-type"]) == (data[::-1], "application/octet-stream")


@pytest.mark.parametrize("path", ["/", "/shop", "/shop/private", "/shop/lifespan", "/shopping/add", "/-/x"])
def test_only_endpoints_are_served(http, path):
    assert http.post(path).status_code == 404


def test_another_method_is_405(http):
    reply = http.get("/shop/add")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize("path", ["/-/healthz", "/-/ready"])
def test_probes(http, path):
    assert (http.get(path).status_code, http.head(path).status_code) == (200, 200)


def test_a_handler_reads_its_own_requests_headers(http, shared_cluster):
    def ask(*headers):
        return http.post("/shop/header", json={"name": "X-Colour"}, headers=headers).json()

    async def ask_through_handle(cluster):
        return await (await cluster.lookup(Shop, "Shop")).header("X-Colour")

    assert ask(("x-colour", "röd".encode()), ("X-COLOUR", "blå".encode("latin-1"))) == "röd, blå"
    assert ask() is None
    assert on_cluster(shared_cluster, ask_through_handle) == "no request"


def test_request_ids_reach_threads_and_streams(http):
    first, second = http.post("/shop/id_on_thread"), http.post("/shop/id_on_thread")
    assert first.json() == first.headers["x-request-id"] != second.json()
    streamed = http.post("/shop/ids", headers={"X-Request-Id": "mine-1"})
    assert [streamed.headers["x-request-id"], *data_of(streamed.iter_lines())] == ["mine-1"] * 3
    odd = http.post("/shop/id_on_thread", headers={"X-Request-Id": "<b> and spaces"})
    assert odd.json().isalnum()


def test_a_handler_chooses_its_status(http):
    message = "no <such> thing\r\nX-Extra: é\ud800"
    reply = http.post("/shop/refuse", content=json.dumps({"status": 404, "message": message[:-1]}))
    assert reply.json() == {"error": message[:-1], "status": 404, "request_id": reply.headers["x-request-id"]}
    assert reply.status_code == 404
    assert (
        http.post("/shop/refuse", content=json.dumps({"status": 409, "message": message})).status_code == 409
    )
    assert http.post("/shop/refuse", json={"status": 410}).json()["error"] == "Gone"
    assert http.post("/shop/refuse", json={"status": 200}).status_code == 500


@pytest.mark.parametrize("how", ["raise", "timeout", "encoding", "result"])
def test_a_failure_is_logged_and_not_shown(http, shared_cluster, how):
    reply = http.post("/shop/fail", json={"how": how})
    assert reply.status_code == 500
    assert "hunter2" not in reply.text and "Error" not in reply.text
    id = reply.json()["request_id"]
    until(lambda: "Error" in ingress_log(shared_cluster).partition(id)[2])


def test_an_overload_further_down_is_503(http):
    reply = http.post("/shop/fail", json={"how": "overloaded"})
    assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    assert "hunter2" not in reply.text


def test_a_full_deployment_is_503_until_there_is_room(http):
    with http.stream("POST", "/tiny/say", json={"words": ["a"], "then": "hold"}) as holder:
        assert holder.status_code == 200
        for path in ("add", "tick"):
            reply = http.post(f"/tiny/{path}")
            assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
    until(lambda: http.post("/tiny/add", json={"a": 1}).status_code == 200)


def test_a_slow_request_is_504_and_cancelled(http):
    assert http.post("/hasty/hang", json={"tag": "slow"}).status_code == 504
    wait_traced(http, "slow cancelled", "/hasty")


def test_the_timeout_of_a_stream_is_for_each_item(http):
    assert data_of(http.post("/hasty/tick", json={"count": 5, "pause": 0.3}).iter_lines()) == [0, 1, 2, 3, 4]


def test_a_client_that_does_not_read_loses_its_stream(http):
    with http.stream("POST", "/hasty/flood", json={"tag": "unread"}) as reply:
        wait_traced(http, "unread cancelled", "/hasty")
        with pytest.raises(httpx.TransportError):
            reply.read()


def test_a_client_that_leaves_cancels_its_handler(http, status):
    with closing(HTTPConnection(urlsplit(status.http_url).netloc)) as connection:
        connection.request("POST", "/shop/hang", b'{"tag": "left"}')
        wait_traced(http, "left started")
    wait_traced(http, "left cancelled")


def test_a_client_that_leaves_cancels_its_stream(http):
    with http.stream("POST", "/shop/say", json={"words": ["a"], "then": "walked out"}) as reply:
        assert next(reply.iter_lines()) == 'data: "a"'
    wait_traced(http, "walked out cancelled")


def test_events_hold_any_text(http):
    words = ["", "a\n\nevent: error\ndata: 1", "\r", "\u2028\u2029\x85\x0b\x1c", "é🙂"]
    reply = http.post("/shop/say", json={"words": words})
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert data_of(reply.iter_lines()) == words


@pytest.mark.parametrize("count", [0, 300])
def test_streams_of_any_length(http, count):
    reply = http.post("/shop/tick", json={"count": count})
    assert (reply.status_code, data_of(reply.iter_lines())) == (200, list(range(count)))


def test_a_stream_that_fails_before_its_first_item_has_a_status(http):
    assert http.post("/shop/say", json={"words": [], "then": "refuse"}).status_code == 403


def test_a_stream_that_fails_later_is_cut(http):
    lines = []
    with (
        http.stream("POST", "/shop/say", json={"words": ["a"], "then": "raise"}) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(reply.iter_lines())
    assert lines[:3] == ['data: "a"', "", "event: error"]
    assert data_of(lines)[1]["status"] == 500 and "hunter2" not in str(lines)


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", "Basic {}", "Bearer {}x"])
def test_a_token_guards_everything_under_its_route(http, header):
    headers = {"Authorization": header.format(TOKEN)} if header else {}
    for method, path in [("POST", "pid"), ("GET", "pid"), ("GET", "openapi.json"), ("POST", "unknown")]:
        reply = http.request(method, f"/shop/pair/{path}", headers=headers)
        assert (reply.status_code, reply.headers["www-authenticate"]) == (401, "Bearer")


def test_the_token_is_neither_passed_on_nor_stored(http, shared_cluster):
    reply = http.post("/shop/pair/header", json={"name": "Authorization"}, headers=AUTHORIZED)
    assert (reply.status_code, reply.json()) == (200, None)
    files = [path for path in shared_cluster.home.path.rglob("*") if path.is_file()]
    assert not any(TOKEN.encode() in path.read_bytes() for path in files)


def test_a_routing_key_keeps_to_one_replica(http):
    def pids(key):
        headers = {**AUTHORIZED, "X-Routing-Key": str(key)}
        return {http.post("/shop/pair/pid", headers=headers).json() for _ in range(3)}

    found = [pids(key) for key in range(24)]
    assert {len(each) for each in found} == {1}
    assert len(set().union(*found)) == 2


def test_openapi_describes_what_is_served(http):
    document = http.get("/shop/pair/openapi.json", headers=AUTHORIZED).json()
    openapi_spec_validator.validate(document)
    assert document["security"] == [{"bearer": []}]
    assert document["paths"]["/shop/pair/add"]["post"]["description"] == "Adds two numbers."
    assert "/shop/pair/private" not in document["paths"]

    def fits(method, body):
        content = document["paths"][f"/shop/pair/{method}"]["post"]["requestBody"]["content"]
        schema = content["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(body)

    changes = [{}, {"count": "2"}, {"speed": "warp"}, {"place": [1]}, {"due": None}, {"part": {}}, {"x": 1}]
    bodies = [("order", {"order": ORDER | change}) for change in changes]
    for method, body in [*bodies, ("shout", "a"), ("shout", ["a"]), ("add", {"a": 1}), ("add", {"b": 1})]:
        assert fits(method, body) == http.post(f"/shop/{method}", json=body).is_success, body


def test_curl(curl):
    assert curl("/shop/add", "-d", '{"a": 1, "b": 3.0}').stdout == "4"
    assert curl("/shop/pid", "-X", "POST").stdout.isdigit()
    assert curl("/shop/tick", "-N", "-d", '{"count": 2}').stdout == "data: 0\n\ndata: 1\n\n"


def test_curl_fails_on_a_cut_stream(curl):
    result = curl("/shop/say", "-d", '{"words": ["a"], "then": "raise"}')
    assert (result.returncode, result.stdout.splitlines()[0]) == (18, 'data: "a"')


def test_a_body_is_not_lost_to_an_offer_of_http2(curl):
    assert curl("/shop/add", "--http2", "-d", '{"a": 1}').stdout == "2"
