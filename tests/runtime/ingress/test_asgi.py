from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

import actors
from tests.runtime.ingress.apps import Broken, Site
from tests.runtime.ingress.cast import Bare
from tests.runtime.ingress.support import client_for, ingress_log, on_cluster, serving, until


@pytest.fixture(scope="module")
def http(shared_cluster, tmp_path_factory):
    journal = tmp_path_factory.mktemp("site") / "journal"
    deployments = (partial(Site, journal), {"route": "/site"}), (Bare, {"route": "/"})
    with serving(shared_cluster, *deployments) as status, client_for(status.http_url) as client:
        yield client
    assert journal.read_text().splitlines() == ["actor up", "app up", "app down", "actor down"]


def wait_traced(http, entry):
    until(lambda: entry in http.post("/site/trace").json())


def test_an_app_sees_its_path_query_state_and_root(http):
    reply = http.get("/site/greet/zoë", params={"times": 2})
    assert reply.json() == {
        "text": "hello zoë" * 2,
        "url": str(http.base_url.join("/site/greet/x")),
        "id": reply.headers["x-request-id"],
    }
    assert reply.headers["x-stamp"] == "stamped"


def test_an_app_gets_bodies_and_gives_its_own_statuses(http):
    assert http.put("/site/size", content=iter([b"x" * 100_000] * 3)).json() == 300_000
    assert http.get("/site/greet/a", params={"times": "x"}).status_code == 422
    assert http.get("/site/nothing").json() == {"detail": "Not Found"}
    assert http.head("/site/openapi.json").status_code == 200
    assert "/site/openapi.json" in http.get("/site/docs").text


def test_an_apps_error_page_is_sent_and_its_error_logged(http, shared_cluster):
    reply = http.get("/site/fail")
    assert (reply.status_code, reply.text) == (500, "Internal Server Error")
    until(lambda: "hunter2" in ingress_log(shared_cluster).partition(reply.headers["x-request-id"])[2])


def test_an_app_streams_until_its_client_leaves(http):
    with http.stream("GET", "/site/stream", params={"tag": "reader"}) as reply:
        assert next(reply.iter_lines()) == "first"
    wait_traced(http, "reader cancelled")


def test_background_tasks_outlive_the_reply_and_the_connection(http):
    assert http.post("/site/later", headers={"Connection": "close"}).status_code == 200
    http.post("/site/release")
    wait_traced(http, "later done")


def test_an_app_runs_only_in_its_actors_turns(http):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: http.get("/anything").text, range(8))) == {"111"}


def test_an_app_at_the_root_leaves_the_ingresss_own_paths(http):
    assert http.get("/-/ready").json() == {"status": "ok"}
    assert http.get("/-/other").status_code == 404


def test_an_app_that_does_not_finish_never_looks_fine(http):
    assert http.get("/silent").status_code == 500
    with pytest.raises(httpx.RemoteProtocolError):
        http.get("/unfinished")


def test_a_failed_startup_fails_the_deploy(http, shared_cluster):
    with pytest.raises(actors.SpawnFailed, match="no database"):
        on_cluster(shared_cluster, lambda cluster: cluster.deploy(Broken, route="/broken"))
