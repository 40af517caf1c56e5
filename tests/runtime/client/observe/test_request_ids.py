import json
import logging
import traceback

import httpx
import pytest
import trio

import actors
from runtime.base.logs._format import set_up_worker_logging
from runtime.client.observe._log_reader import LogReader
from tests.clusters import eventually
from tests.runtime.client.observe.cast import Front, Leaf, divide


@pytest.fixture
async def near():
    async with actors.open_supervisor() as supervisor:
        leaf = await supervisor.spawn(Leaf)
        yield await supervisor.spawn(Front, leaf), leaf


async def test_each_call_gets_an_id_that_every_hop_keeps(near):
    front, _ = near
    first, second = set(await front.ids()), set(await front.ids())
    assert len(first) == len(second) == 1
    assert first != second and None not in first
    with actors.use_request_id("mine-1"):
        assert await front.ids() == ["mine-1"] * 6
    assert actors.current_request_id() is None


async def test_a_batch_has_all_its_requests_ids(near):
    found = []

    async def call(id):
        with actors.use_request_id(id):
            found.append(await near[1].batch_id(0))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(call, "a")
        nursery.start_soon(call, "b")
    assert found in (["a,b"] * 2, ["b,a"] * 2)


async def test_an_actor_does_not_keep_the_id_of_the_request_that_spawned_it():
    class IdRecorder(actors.Actor):
        def __init__(self):
            seen.append(actors.current_request_id())

    seen = []
    with actors.use_request_id("mine"):
        async with actors.open_supervisor() as supervisor:
            await supervisor.spawn(IdRecorder)
    assert seen == [None]


@pytest.mark.parametrize("id", ["", "a b", "a\nb", "é", "x" * 129, 7, None])
def test_bad_ids(id):
    with pytest.raises(ValueError, match="a request id is"), actors.use_request_id(id):
        pass


async def test_from_the_ingress_to_tasks_and_log_lines(cluster):
    leaf = await cluster.spawn(Leaf, name="logged-leaf")
    await cluster.deploy(Front, leaf, name="front", route="/front")
    async with httpx.AsyncClient(base_url=cluster.http_url, trust_env=False, timeout=60) as http:
        assert (await http.post("/front/ids", headers={"X-Request-Id": "from-7"})).json() == ["from-7"] * 6
        fresh = await http.post("/front/task_id")
        assert fresh.json() == fresh.headers["x-request-id"]

    async def logged():
        session = cluster._session
        passages = await LogReader(session.endpoint, session.head, "logged-leaf").read_to_end()
        return [line for passage in passages for line in passage.lines]

    assert await eventually(logged) == ["INFO app: at the leaf [request from-7]"]


@pytest.fixture
def log(monkeypatch, capsys):
    """Sets logging up as a worker does, and gives a function that reads the lines."""

    def set_up(as_json=False, **users_config):
        monkeypatch.setattr(logging.root, "handlers", [])
        if users_config:
            logging.basicConfig(**users_config)
        set_up_worker_logging("Leaf(x)", "n1", as_json=as_json)
        return lambda: capsys.readouterr().err.splitlines()

    level = logging.root.level
    yield set_up
    logging.root.setLevel(level)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "INFO app: at the leaf [request r1]"),
        ({"level": "INFO"}, "INFO app: at the leaf [request r1]"),
        ({"level": "INFO", "format": "<%(request_id)s> %(message)s"}, "<r1> at the leaf"),
    ],
)
async def test_users_own_logging_set_up(near, log, config, expected):
    read = log(**config)
    with actors.use_request_id("r1"):
        await near[1].id()
    assert read() == [expected]


async def test_json_lines(near, log):
    read = log(as_json=True)
    with actors.use_request_id("r1"):
        await near[1].id()
    try:
        await near[0].fail()
    except ZeroDivisionError:
        logging.getLogger("app").exception("two\nlines", extra={"request_id": "theirs"})
    first, second = map(json.loads, read())
    assert first.pop("time").endswith("+00:00") and first.pop("pid") > 0
    assert first == {
        "level": "INFO",
        "logger": "app",
        "message": "at the leaf",
        "request_id": "r1",
        "actor": "Leaf(x)",
        "node": "n1",
        "items": 3,
        "odd": "{1j: nan}",
    }
    assert (second["message"], second["request_id"]) == ("two\nlines", "theirs")
    assert "return 1 / by" in second["traceback"]


def frames_printed(error):
    lines = "".join(traceback.format_exception(error)).splitlines()
    return [line.rpartition(" in ")[2] for line in lines if line.lstrip().startswith('File "')]


async def test_a_traceback_over_two_hops_has_only_the_users_frames(near):
    with pytest.raises(ZeroDivisionError) as caught:
        await near[0].fail()
    here = "test_a_traceback_over_two_hops_has_only_the_users_frames"
    assert frames_printed(caught.value) == [here, "fail", "divide", "fail"]


async def test_so_has_a_tasks(cluster):
    with pytest.raises(ZeroDivisionError) as caught:
        await cluster.run(divide, 0)
    assert frames_printed(caught.value) == ["test_so_has_a_tasks", "divide"]
    with pytest.raises(ZeroDivisionError) as caught:
        async with cluster.map(divide, [0]) as results:
            await anext(results)
    assert frames_printed(caught.value) == ["test_so_has_a_tasks", "divide"]
