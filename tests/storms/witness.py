"""A client that keeps calls, HTTP requests and a job going: `python -m tests.storms.witness`.

For each line on its stdin, it starts a new actor, and prints what it has seen so far as one line of JSON.
"""

import json
import os
import sys
from collections import Counter
from contextlib import suppress
from functools import partial

import httpx
import trio

import actors
import runtime
from runtime.base._waiting import persistently
from runtime.client import _jobs
from runtime.model._needs import Needs

_PAUSE_SECONDS = 0.1


class Mirror(actors.Actor):
    @runtime.endpoint
    @actors.idempotent
    async def reflect(self, number: int) -> list[int]:
        return [number, os.getpid()]


class Witness:
    def __init__(self, cluster):
        self.cluster = cluster
        self.outcomes = Counter()
        self.pids = set()

    async def keep_asking(self, kind, ask):
        number = 0
        while number := number + 1:
            try:
                answer, pid = await ask(number)
                self.pids.add(pid)
                outcome = "ok" if answer == number else "wrong"
            except httpx.HTTPStatusError as error:
                outcome = str(error.response.status_code)
            except (actors.ActorError, httpx.TransportError) as error:
                outcome = type(error).__name__
            self.outcomes[f"{kind} {outcome}"] += 1
            await trio.sleep(_PAUSE_SECONDS)

    async def report(self, job):
        async def try_new_work():
            with suppress(actors.SpawnFailed):  # A fault may have hit its node.
                await actors.stop(await self.cluster.spawn(Mirror))
                return True

        began = trio.current_time()
        while not await persistently(try_new_work):  # noqa: ASYNC110
            await trio.sleep(_PAUSE_SECONDS)
        seconds = trio.current_time() - began
        status = await persistently(self.cluster.status)
        job = await persistently(self.cluster._session.jobs.status, job)
        return {
            "leader": status.head.address,
            "standbys": status.head.standbys,
            "epoch": status.head.epoch,
            "seconds": seconds,
            "outcomes": self.outcomes,
            "pids": sorted(self.pids),
            "nodes": sorted(each.id for each in status.nodes),
            "job": [job.state, job.attempt],
        }


async def post(http, url, number):
    return (await http.post(f"{url}/mirror/reflect", json={"number": number})).raise_for_status().json()


async def main():
    async with runtime.connect() as cluster, httpx.AsyncClient(trust_env=False, timeout=60) as http:
        witness, session = Witness(cluster), cluster._session
        handle = await cluster.deploy(Mirror, name="mirror", route="/mirror")
        ref = await cluster.spawn(Mirror, restart="permanent", max_restarts=1000)
        job = await _jobs.submit(session, ["sleep", "100000"], needs=Needs())
        urls = [each.http_url for each in (await cluster.status()).nodes]
        stdin, stdout = (trio.lowlevel.FdStream(os.dup(fd)) for fd in (0, 1))
        async with actors.open_background() as nursery, stdin, stdout:
            nursery.start_soon(witness.keep_asking, "ref", ref.reflect)
            nursery.start_soon(witness.keep_asking, "handle", handle.reflect)
            for url in urls:
                nursery.start_soon(witness.keep_asking, "HTTP", partial(post, http, url))
            async for _ in stdin:
                await stdout.send_all(json.dumps(await witness.report(job)).encode() + b"\n")
        await session.jobs.request_stop(job)
        await session.jobs.wait_ended(job)
        await cluster.undeploy("mirror")


if __name__ == "__main__":
    sys.exit(trio.run(main))
