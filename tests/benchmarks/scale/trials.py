"""The trials that need nothing but the public interface. Each takes a `Meter` and a size."""

import gc
import json
import os
import zlib
from contextlib import AsyncExitStack
from functools import partial
from urllib.parse import urlsplit

import psutil
import trio

import actors
import runtime
from tests.benchmarks.scale.cast import Barrier, Unit, negate
from tests.benchmarks.scale.meter import check, peak_bytes, pids_by_role

_AT_ONCE = 10


async def for_each(function, items, at_once=_AT_ONCE):
    """The results, in the order that they came."""
    results, remaining = [], iter(items)

    async def work():
        for item in remaining:
            results.append(await function(item))

    async with trio.open_nursery() as nursery:
        for _ in range(at_once):
            nursery.start_soon(work)
    return results


async def check_negates(method, number):
    check(await method(number), -number)


async def in_process_actors(meter, count):
    def resident_bytes():
        gc.collect()
        return psutil.Process().memory_info().rss

    async with AsyncExitStack() as stack:
        supervisor = await stack.enter_async_context(actors.open_supervisor())
        await check_negates((await supervisor.spawn(Unit)).negate, 1)
        before = resident_bytes()
        with meter.cpu("spawn one", count, "µs", "client"):
            refs = [await supervisor.spawn(Unit) for _ in range(count)]
        meter.rows["an idle one: KB"] = (resident_bytes() - before) / count / 1000
        with meter.cpu("call one", count, "µs", "client"):
            for number, ref in enumerate(refs):
                await check_negates(ref.negate, number)
        meter.rows["an idle one that has been called: KB"] = (resident_bytes() - before) / count / 1000
        with meter.cpu("stop one", count, "µs", "client"):
            await stack.aclose()


async def workers(meter, count):
    async with meter.open_cluster(**meter.patient_settings) as cluster:
        await check_negates((await cluster.spawn(Unit)).negate, 1)

        async def start(_):
            ref = await cluster.spawn(Unit)
            return ref, await ref.pid()

        with meter.cpu("spawn and call one", count, "ms", "client", "head", "node", "workers"):
            started = dict(await for_each(start, range(count)))
        check(len(set(started.values())), count)
        await meter.idle("an idle one, each second", count, "client", "head", "node", "workers")
        memory = sum(psutil.Process(pid).memory_full_info().pss for pid in started.values())
        meter.rows["an idle one: MB of PSS"] = memory / count / 1e6
        with meter.cpu("kill one, all at once", count, "ms", "client", "head", "node"):
            check(await for_each(actors.kill, started, count), [actors.Killed()] * count)


async def replicas(meter, count):
    async with meter.open_cluster() as cluster:
        await check_negates((await cluster.spawn(Unit)).negate, 1)
        with meter.cpu("deploy one", count, "ms", "head", "node"):
            handle = await cluster.deploy(Unit, replicas=count)
        answered = set()
        while len(answered) < count:
            answered.add(await handle.pid())
        await meter.idle("an idle one, each second", count, "client", "head", "workers")
        calls = meter.repeats(10_000)
        with meter.cpu("a call, 10 in flight", calls, "µs", "client"):
            await for_each(partial(check_negates, handle.negate), range(calls))
        with meter.cpu("a call, 1,000 in flight", calls, "µs", "client"):
            await for_each(partial(check_negates, handle.negate), range(calls), meter.repeats(1000))
        with meter.cpu("a call with a key, 1,000 in flight", calls, "µs", "client"):
            await for_each(
                lambda number: check_negates(runtime.with_key(handle, str(number % 1000)).negate, number),
                range(calls),
                meter.repeats(1000),
            )
        with meter.cpu("undeploy one", count, "ms", "head", "node"):
            await cluster.undeploy("Unit")


async def calls(meter, count):
    rounds = -(-meter.repeats(20_000) // count)
    async with meter.open_cluster() as cluster:
        barrier = await cluster.spawn(Barrier, count)
        with meter.cpu("a call", rounds * count, "µs", "client", "workers"):
            await for_each(partial(check_negates, barrier.negate), range(rounds * count), count)
        with meter.cpu("a call that is cancelled", rounds * count, "µs", "client", "workers"):
            for _ in range(rounds):
                async with actors.open_background() as nursery:
                    for _ in range(count):
                        nursery.start_soon(barrier.hang)
                    await barrier.wait_hanging(count)
                await barrier.wait_hanging(0)


async def queued_tasks(meter, count):
    async with meter.open_cluster() as cluster:
        run = partial(cluster.run, negate, resources={"missing": 1}, wait_for_node=True)
        await check_negates(partial(cluster.run, negate), 1)
        async with AsyncExitStack() as stack:
            nursery = await stack.enter_async_context(actors.open_background())
            with meter.cpu("queue one", count, "µs", "client"):
                for number in range(count):
                    nursery.start_soon(run, number)
                while sum(each.count for each in (await cluster.status()).demands) != count:  # noqa: ASYNC110
                    await trio.sleep(0.1)
            with meter.cpu("cancel one", count, "µs", "client"):
                await stack.aclose()
        await check_negates(partial(cluster.run, negate), 2)


async def connections(meter, count):
    async with meter.open_cluster() as cluster:
        await cluster.deploy(Unit, route="/unit")
        url = urlsplit(cluster.http_url)
        ingress = psutil.Process(pids_by_role()["ingress"][0])

        async def post(stream, number):
            body = json.dumps({"number": number}).encode()
            await stream.send_all(
                b"POST /unit/negate HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
                b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
            reply, expected = b"", b"%d" % -number
            while len(reply.partition(b"\r\n\r\n")[2]) < len(expected) and (
                more := await stream.receive_some()
            ):
                reply += more
            check((reply[:12], reply.partition(b"\r\n\r\n")[2]), (b"HTTP/1.1 200", expected))

        async def connect(number):
            await post(stream := await trio.open_tcp_stream(url.hostname, url.port), number)
            return stream

        async def keep_posting(stream):
            for number in range(each):
                await post(stream, number)

        await (await connect(0)).aclose()
        before = ingress.memory_info().rss
        with meter.cpu("connect and make a first request", count, "µs", "ingress"):
            streams = await for_each(connect, range(count))
        each = -(-meter.repeats(20_000) // count)
        with meter.cpu("a request, with all connections busy", each * count, "µs", "ingress", "workers"):
            await for_each(keep_posting, streams, count)
        meter.rows["a busy one: KB in the ingress"] = (ingress.memory_info().rss - before) / count / 1000
        await for_each(trio.SocketStream.aclose, streams)
        await cluster.undeploy("Unit")


async def _argument(make, meter, mebibytes):
    async with meter.open_cluster() as cluster:
        unit = await cluster.spawn(Unit)
        await unit.checksum(make(b"warm"))
        payload = make(os.urandom(2**20 + 1) * mebibytes)
        expected = zlib.crc32(payload)
        with meter.cpu("a MiB", mebibytes, "ms", "client", "workers"):
            check(await unit.checksum(payload), expected)
        pids = pids_by_role()
        others = [*pids["head"], *pids["node"]]
        for role, group in ("client", pids["client"]), ("worker", [await unit.pid()]), ("others", others):
            meter.rows[f"peak memory of the {role}, in payloads"] = max(map(peak_bytes, group)) / len(payload)


async def bytes_argument(meter, mebibytes):
    await _argument(bytes, meter, mebibytes)


async def array_argument(meter, mebibytes):
    import numpy

    await _argument(partial(numpy.frombuffer, dtype=numpy.uint8), meter, mebibytes)
