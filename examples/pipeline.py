"""A pipeline of two deployments, each with its own replicas: the second gets the first's handle."""

import json
import re
import urllib.request
from collections import Counter

import trio

import actors
import runtime


class Splitter(actors.Actor):
    """It has no endpoint, so only those who hold its handle can reach it."""

    @actors.idempotent
    async def split(self, text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())


# It mostly waits for the splitter, so each replica takes many requests at once.
class Keywords(actors.Actor, concurrency=16):
    def __init__(self, splitter: Splitter) -> None:
        self._splitter = splitter

    @runtime.endpoint
    @actors.idempotent
    async def top(self, documents: list[str], count: int = 3) -> dict[str, int]:
        words = Counter[str]()

        async def tally(document: str) -> None:
            words.update(await self._splitter.split(document))

        # If our caller gives up, these calls are cancelled too, in whichever replicas they run.
        async with trio.open_nursery() as nursery:
            for document in documents:
                nursery.start_soon(tally, document)
        return dict(words.most_common(count))


def post(url: str, arguments: dict[str, object]) -> object:
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(url, json.dumps(arguments).encode(), timeout=60) as response:
        return json.load(response)


async def main() -> None:
    documents = ["Let it crash.", "Let a supervisor restart it.", "It works."]
    async with runtime.open_cluster() as cluster:
        splitter = await cluster.deploy(Splitter, replicas=2)
        keywords = await cluster.deploy(Keywords, splitter, route="/keywords")

        print("Through a handle:", await keywords.top(documents, 2))
        url = f"{cluster.http_url}/keywords/top"
        print("Over HTTP:", await trio.to_thread.run_sync(post, url, {"documents": documents, "count": 2}))


if __name__ == "__main__":
    trio.run(main)
