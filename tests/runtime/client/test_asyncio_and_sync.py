"""The cluster from asyncio and from synchronous code, and asyncio actors in its workers."""

import asyncio
import itertools
import json
import threading

import aiohttp
import pytest

import actors
import runtime
from actors.testing import check_process_leaks
from tests.clusters import is_alive
from tests.runtime.cast import Counter
from tests.runtime.client.asyncio_cast import Front, add_and_return, sleep_on_asyncio
from tests.runtime.ingress.support import until


@pytest.fixture(autouse=True)
def nothing_is_left(shared_cluster, runtime_home, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    with check_process_leaks():
        yield


def test_an_asyncio_program_and_an_asyncio_deployment(tmp_path):
    async def use(cluster):
        front = await cluster.deploy(Front, tmp_path / "checked", route="/front")
        assert await runtime.with_key(front, "a").add(1) == (101, None)
        async with aiohttp.ClientSession(cluster.http_url) as http:
            async with http.post("/front/add", json={"by": 1}, headers={"X-Request-Id": "r1"}) as reply:
                assert await reply.json() == [102, "r1"]
            async with http.post("/front/negated", json={"end": 2}) as reply:
                assert await reply.text() == "data: 0\n\ndata: -1\n\n"
            async with http.post("/front/anything", data="total") as reply:
                assert await reply.text() == "total 102"

        async def ones():
            try:
                while True:
                    await asyncio.sleep(0.001)
                    yield 1
            finally:
                closed.set()

        closed = asyncio.Event()
        async with runtime.current_cluster().map(front.add, ones(), max_in_flight=1) as results:
            assert [(await anext(results))[0] for _ in range(2)] == [103, 104]
        assert closed.is_set()
        await asyncio.to_thread(until, (tmp_path / "checked").exists)
        return await front.pids()

    async def main():
        async with runtime.connect() as cluster:
            try:
                return await use(cluster)
            finally:
                await cluster.undeploy("Front")

    pids = asyncio.run(main())
    until(lambda: not any(map(is_alive, pids)))


def test_a_synchronous_script():
    def on_no_loop():
        for number in itertools.count(1):
            assert threading.current_thread().name != "trio-actors"
            yield -number

    with runtime.sync.connect() as cluster:
        assert cluster.status().head.address == cluster.address
        counter = cluster.spawn(Counter, 1, name="synchronous")
        assert cluster.run(add_and_return, counter)[0].add() == 12
        assert cluster.lookup(Counter, "synchronous").add() == 13
        with pytest.raises(RuntimeError, match='loop="asyncio"'):
            cluster.run(sleep_on_asyncio)
        with (
            cluster.open_pool(Counter) as pool,
            cluster.map(abs, on_no_loop(), max_in_flight=2) as sizes,
            cluster.map(runtime.with_key(pool, "a").add, sizes, max_in_flight=1) as totals,
        ):
            assert list(itertools.islice(totals, 3)) == [1, 3, 6]
        with cluster.open_supervisor() as supervisor:
            child = supervisor.spawn(Counter)
            with pytest.raises(actors.ActorDied, match="code 3"):
                child.exit(3)
            assert child.add() == 1
        pid = counter.pid()
    until(lambda: not is_alive(pid))
    with pytest.raises(actors.ActorError):
        counter.add()


def test_connecting_fails_as_it_does_on_trio():
    with pytest.raises(actors.Unauthorized):
        runtime.sync.connect(token="wrong")
    with pytest.raises(TypeError, match="runtime.sync"), runtime.connect():
        pass


@pytest.mark.parametrize("ordered", [True, False])
def test_a_synchronous_map_gives_every_outcome_and_keeps_its_limit(ordered):
    texts, taken, outcomes = [str(n) if n % 37 else "bad" for n in range(200)], [], []

    def items():
        for text in texts:
            taken.append(text)
            yield text

    with (
        runtime.sync.connect() as cluster,
        cluster.map(json.loads, items(), ordered=ordered, max_in_flight=16) as numbers,
    ):
        for _ in texts:
            # This lets results gather, so that several come to this thread together.
            until(lambda: len(taken) >= min(len(texts), len(outcomes) + 8))
            try:
                outcomes.append(str(next(numbers)))
            except ValueError:
                outcomes.append("bad")
            assert len(taken) <= len(outcomes) + 16
        assert list(numbers) == []
    assert outcomes == texts if ordered else sorted(outcomes) == sorted(texts)
