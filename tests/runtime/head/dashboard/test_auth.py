import pytest

from runtime.base._secrets import metrics_token
from runtime.head.dashboard._auth import KEY_SECONDS, DashboardAuth, Refused, Request
from runtime.services._observing import TICKET_SECONDS


def status(auth, needs="none", secret="", now=0, **headers):
    headers = {"host": "127.0.0.1:7480", "authorization": f"Bearer {secret}", **headers}
    try:
        auth.check(Request("GET", "/", headers, "http", "10.0.0.5"), needs, now)
    except Refused as refusal:
        return refusal.status
    return 200


@pytest.fixture
def auth():
    return DashboardAuth("the token", ["Head-1"])


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:7480", "10.0.0.5:7480", "HEAD-1"])
def test_our_own_hosts(auth, host):
    assert status(auth, host=host) == status(auth, host=host, origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "host",
    ["", "other.test", "10.0.0.6", "localhost.other.test", "other.test@localhost", "localhost/x", "[::1"],
)
def test_a_foreign_host_is_refused_whatever_it_holds(auth, host):
    assert status(auth, "token", "the token", host=host) == 403


@pytest.mark.parametrize(
    "origin", ["", "null", "http://other.test", "http://127.0.0.1:8000", "https://127.0.0.1:7480"]
)
def test_a_foreign_origin_is_refused_and_spends_no_ticket(auth, origin):
    ticket = auth.issue_ticket("localhost", 0)
    assert status(auth, "ticket", ticket, origin=origin) == 403
    assert status(auth, "ticket", ticket) == 200


def test_the_name_that_a_ticket_was_asked_under_is_ours(auth):
    assert status(auth, host="head.cluster.test") == 403
    auth.issue_ticket("head.cluster.test", 0)
    assert status(auth, host="head.cluster.test") == 200


def test_tickets_work_once_and_secrets_expire(auth):
    first, second, key = auth.issue_ticket("a", 0), auth.issue_ticket("a", 0), auth.issue_key(0)
    assert [status(auth, "ticket", first) for _ in range(2)] == [200, 401]
    assert status(auth, "ticket", second, TICKET_SECONDS) == 401
    assert [status(auth, "key", key, now) for now in (0, KEY_SECONDS - 1, KEY_SECONDS)] == [200, 200, 401]


def test_each_secret_works_only_where_it_is_needed(auth):
    secrets = {"ticket": auth.issue_ticket("a", 0), "key": auth.issue_key(0), "token": "the token"}
    for needs, right in secrets.items():
        for secret in ("", "é", *secrets.values()):
            assert status(auth, needs, secret) == (200 if secret == right else 401)
        assert status(auth, needs, metrics_token("the token")) == (200 if needs == "token" else 401)
        assert status(auth, needs, metrics_token("another cluster's")) == 401
