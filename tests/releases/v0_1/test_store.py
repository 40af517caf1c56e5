"""Today's code opens the store that release 0.1.0 wrote, and runs what is in it. See make.py."""

import json
import sqlite3
import sys
import urllib.error
import urllib.request
from contextlib import closing

import pytest
import trio

import actors
import runtime
from tests.e2e.shell import PATIENCE_SECONDS, post
from tests.releases.v0_1.project.records import RECORDS
from tests.releases.v0_1.project.shop import Counter, Holder, Prices
from tests.runtime.ingress.support import until

NODE_OPTIONS = "--cpus", "4", "--resources", '{"licence": 2, "upgraded": 1}', "--labels", '{"zone": "a"}'

# grpcio keeps threads and descriptors that the leak check would find, so it gets a process of its own.
GRPC_CLIENT = """
import sys, grpc
from google.protobuf.wrappers_pb2 import StringValue
with grpc.insecure_channel(sys.argv[1], options=[("grpc.enable_http_proxy", 0)]) as channel:
    call = channel.unary_unary("/shop.Front/Price", StringValue.SerializeToString, StringValue.FromString)
    print(call(StringValue(value="bolt"), timeout=60, wait_for_ready=True).value)
"""

pytestmark = pytest.mark.xdist_group("release-0.1")


class Notebook(actors.Actor):
    """The messages of the class in project/notebook.py, which cannot be imported without running it."""

    async def greet(self, name): ...
    async def square(self, number): ...
    async def weigh(self, number): ...
    async def shout(self, text): ...
    async def call_itself(self): ...
    async def refuse(self): ...
    async def read_counter(self): ...
    async def globals(self): ...
    async def changed_names(self): ...
    async def count_nodes(self): ...
    async def use_sync_functions(self, address, token): ...

    @actors.stream
    async def count(self, end):
        yield


class OnAsyncio(Notebook):
    async def loop_name(self): ...


def request(url, body=None, token="open-sesame"):
    """The status and the body of the answer."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        asked = urllib.request.Request(url, body, {"Authorization": f"Bearer {token}"})
        response = without_proxy.open(asked, timeout=PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read()


async def ready(cluster, name):
    with trio.fail_after(PATIENCE_SECONDS):
        while True:
            [found] = [each for each in (await cluster.status()).deployments if each.name == name]
            if found.state == "ready":
                return found
            await trio.sleep(0.05)


async def test_a_deployment_answers_its_handle_in_its_environment(cluster):
    deployment = await ready(cluster, "prices")
    assert (deployment.route, deployment.target) == ("/prices", 1)
    # The suffix is a digest of the code, the arguments and the environment. If it changed, an upgrade
    # would replace the replicas of every deployment that is deployed again unchanged.
    assert deployment.version == "1.2+b1432a51"
    prices = await cluster.lookup(Prices, "prices")
    assert await prices.price("beam") == "90 EUR"
    assert await prices.environment() == {
        "pip": "from a wheel",
        "py_modules": "from a module",
        "working_dir": "from the working directory",
        "env_vars": "fast",
        "pass_env": "",
    }


async def test_a_deployment_keeps_its_routes_and_its_token(cluster):
    await ready(cluster, "prices")
    url = f"{cluster.http_url}/prices"
    assert request(f"{url}/price", b'{"name": "bolt"}') == (200, b'"2 EUR"')
    assert request(f"{url}/price", b'{"name": "nut"}')[0] == 404
    assert request(f"{url}/price", b'{"name": "bolt"}', token="wrong")[0] == 401
    assert request(f"{url}/names", b"") == (200, b'data: "bolt"\n\ndata: "beam"\n\n')
    assert request(f"{url}/double", b"21") == (200, b"42")
    assert request(f"{url}/reverse", b"abc") == (200, b"cba")
    assert json.loads(request(f"{url}/openapi.json")[1])["info"]["version"] == "1.2"


async def test_a_deployment_with_a_stored_handle_serves_its_app_and_grpc(reopened, cluster):
    for name in "prices", "front":
        await ready(cluster, name)
    assert request(f"{cluster.http_url}/front/beam") == (200, b"90 EUR")
    assert reopened.python("-c", GRPC_CLIENT, cluster.grpc_address).succeeds() == "2 EUR\n"


async def test_a_detached_actor_calls_through_its_stored_refs_and_handles(cluster):
    await ready(cluster, "prices")
    holder, counter = await cluster.lookup(Holder, "holder"), await cluster.lookup(Counter, "counter")
    assert await holder.add(5) == 105
    assert await counter.add(-5) == 100
    assert (await actors.info(counter)).incarnation == 2
    assert await holder.ask_prices("bolt") == ["2 EUR", "2 EUR"]


async def test_our_records_in_unannotated_arguments_come_back_whole(cluster):
    holder = await cluster.lookup(Holder, "holder")
    assert await holder.records() == RECORDS


async def test_refs_to_ended_actors_still_tell_how_they_ended(cluster):
    cause_of = (await cluster.lookup(Holder, "holder")).cause_of
    crashed = await cause_of("crashed")
    assert (crashed.type_name, crashed.message) == ("ValueError", "on purpose")
    assert await cause_of("killed") == actors.Killed()
    assert await cause_of("stopped") == actors.Stopped("request")
    assert await cause_of("exited") == actors.ProcessExited(code=3)
    assert isinstance(await cause_of("stalled"), actors.Stalled)
    assert isinstance(await cause_of("out-of-memory"), actors.OutOfMemory)
    assert isinstance(await cause_of("node-lost"), actors.NodeLost)


def test_unfinished_jobs_finish_and_a_finished_one_keeps_its_output(reopened):
    ids = [each["id"] for each in json.loads(reopened.runtime("job", "list", "--json").succeeds())]
    followers = [reopened.runtime("job", "logs", "--follow", id) for id in ids]
    finished, retried, pending = (each.succeeds().splitlines() for each in followers)
    assert finished == ["finished before the upgrade"]
    assert (retried[0], retried[-1]) == ("waiting for the upgrade", "retried 120")
    assert pending == ["pending 120"]
    jobs = json.loads(reopened.runtime("job", "list", "--json").succeeds())
    assert [(each["state"], each["attempt"]) for each in jobs] == [("succeeded", n) for n in (1, 2, 1)]


def test_the_token_and_the_events_are_kept(reopened):
    token, events = reopened.runtime("token"), reopened.runtime("events", "--json")
    assert token.succeeds() == "the-token-of-a-test-fixture\n"
    assert "Casualty(crashed)" in [each["subject"] for each in json.loads(events.succeeds())]


@pytest.mark.parametrize("name", ["notebook", "cells"])
async def test_a_notebooks_class_runs_each_kind_of_method(cluster, same_python, name):
    notebook = await cluster.lookup(Notebook, name)
    assert await notebook.greet("you") == "hello you by handle"
    assert await notebook.square(7) == 49
    assert await notebook.weigh(2) == 6
    assert await notebook.shout("quiet") == "QUIET"
    assert await notebook.call_itself() == [3, "A", [0, 1]]
    async with notebook.count(3) as numbers:
        assert [each async for each in numbers] == [0, 1, 2]
    with pytest.raises(actors.RemoteError, match="TooBusy: come back later"):
        await notebook.refuse()
    assert await notebook.read_counter() == 100
    assert await notebook.count_nodes() == 1


async def test_a_notebooks_endpoints_are_served(cluster, same_python):
    await ready(cluster, "cells")
    url = f"{cluster.http_url}/cells"
    assert post(f"{url}/greet", {"name": "you"}) == "hello you by HTTP"
    assert post(f"{url}/move", {"point": {"x": 1, "y": 2}}) == {"x": 11, "y": 22}
    assert request(f"{url}/greet", b'{"name": "nobody"}')[0] == 410


async def test_a_notebooks_globals_are_todays_public_names_and_records(cluster, same_python):
    notebook = await cluster.lookup(Notebook, "notebook")
    assert await notebook.changed_names() == []
    assert await notebook.globals() == [runtime.Autoscale(1, 3, 2.0), RECORDS, 2]


async def test_a_notebooks_copies_of_the_synchronous_functions_work(cluster, same_python):
    notebook = await cluster.lookup(Notebook, "notebook")
    results = await notebook.use_sync_functions(cluster.address, "the-token-of-a-test-fixture")
    assert results == [3, 1, actors.Killed(), 1, actors.Stopped()]


async def test_a_notebooks_asyncio_actor_runs(cluster, same_python):
    actor = await cluster.lookup(OnAsyncio, "on-asyncio")
    assert "Loop" in await actor.loop_name()
    async with actor.count(2) as numbers:
        assert [each async for each in numbers] == [0, 1]


async def test_the_upgraded_store_keeps_reservations(reopened, cluster):
    def stored():
        with closing(sqlite3.connect(f"file:{reopened.home}/head.sqlite?mode=ro", uri=True)) as store:
            return [id.decode() for (id,) in store.execute("SELECT key FROM head_reservations")]

    async with cluster.reserve([{"CPU": 0.01}] * 2) as slots:
        assert stored() == [slots[0].reservation]
    assert stored() == []


def test_a_notebooks_actor_is_refused_only_by_another_python(reopened, stored_home):
    here = "{}.{}".format(*sys.version_info)
    refusal = f"cpython {stored_home.name} cannot run on this node's cpython {here}. Use the same version"
    if stored_home.name == here:
        assert refusal not in reopened.runtime("events", "--json").succeeds()
    else:
        until(lambda: refusal in reopened.runtime("events", "--json").succeeds())
