"""Which ports `runtime start` asks for."""

import pytest

from runtime.cli import _start


@pytest.mark.parametrize(
    ("options", "ports"),
    [
        ((), (7480, 0)),
        (("--port", 0), (0,)),
        (("--http-port", 7480), (0,)),
        (("--dashboard-port", 9000), (9000,)),
        (("--dashboard-port", 9000, "--port", 0), (9000,)),
    ],
)
def test_the_dashboards_port_gives_way_unless_it_is_asked_for(command, monkeypatch, options, ports):
    requests = []
    monkeypatch.setattr(_start, "run", lambda _, request, *rest: requests.append(request))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert command("start", *options)[0] == 0
    assert list(map(_start._dashboard_ports, requests)) == [ports]


def test_a_joining_node_has_no_dashboard(command):
    code, _, errors = command("start", "--address", "ws://127.0.0.1:1", "--dashboard-port", 9000)
    assert (code, "cannot go with --address" in errors) == (2, True)
