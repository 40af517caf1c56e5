"""Take the README's picture: `python -m tests.runtime.head.dashboard.picture docs/dashboard.png`.

It runs a cluster of two nodes, and sends it requests for two minutes. With `--pages FOLDER` it then causes
some trouble, and saves every page there, wide and narrow, for looking over a change to the page.
"""

import argparse
import itertools
import math
import os
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import trio
from PIL import Image

import actors
import runtime
from runtime.client._jobs import submit
from runtime.model._needs import Needs
from runtime.services._observing import DashboardService
from tests.clusters import open_rig
from tests.runtime.cast import Counter
from tests.runtime.head.dashboard.browser import Page, open_browser
from tests.runtime.head.dashboard.cast import Model, Room
from tests.runtime.ingress.support import async_client_for

_PICTURE_HEIGHT = 838
PAGES = (
    *("overview", "deployments", "keys?key=room-1", "actors", "nodes", "jobs"),
    *("logs?of=classifier&at=failure", "events"),
)


async def keep_calling(call, rate):
    """Call at random times, about `rate` times a second, with a slow swell."""

    async def once():
        with suppress(actors.ActorError):
            await call()

    began = trio.current_time()
    async with trio.open_nursery() as nursery:
        while True:
            nursery.start_soon(once)
            await trio.sleep(
                random.expovariate(rate * (1 - 0.4 * math.cos((trio.current_time() - began) / 14)))
            )


async def save(page, path, width, height=None):
    await page.resize(width)
    await page.resize(width, height or await page.run("return document.documentElement.scrollHeight"))
    await trio.to_thread.run_sync(page.browser.save_screenshot, path)


async def save_every_page(page, cluster, classifier, folder):
    counter = await cluster.spawn(Counter, name="visits", restart="permanent")
    for failing in counter.exit(3), classifier.predict("raise"):
        with suppress(actors.ActorError):
            await failing
    for command in ("sh", "-c", "echo 'no such table'; exit 2"), ("echo", "all done"):
        job = await submit(cluster._session, command, needs=Needs())
    async with (
        cluster.reserve([{"CPU": 1}] * 2, placement="spread") as slots,
        cluster.share(os.urandom(3 * 1024**2)) as shared,
        (await cluster.spawn(Model, name="trainer", slot=slots[0])).keep(shared),
        actors.open_background() as nursery,
    ):
        nursery.start_soon(lambda: cluster.deploy(Model, name="ranker", replicas=2, resources={"CPU": 4}))
        await trio.sleep(8)
        for place, width in itertools.product([*PAGES, f"jobs?id={job}"], [1280, 390]):
            await page.go(place)
            await trio.sleep(1.5)
            await save(page, folder / f"{place.partition('?')[0]}-{width}.png", width)


async def main(options, folder, page):
    async with (
        open_rig(folder / "home", {"CPU": 4}, {"CPU": 4}) as rig,
        rig.connect() as cluster,
        actors.open_background() as nursery,
    ):
        served = {"name": "classifier", "route": "/classify", "replicas": 2, "resources": {"CPU": 1}}
        classifier = await cluster.deploy(Model, 0.12, **served)
        rooms = await cluster.deploy(Room, name="rooms", resources={"CPU": 1})
        await cluster.deploy(Model, 0.09, canary=0.2, **served)
        link = await DashboardService.at(cluster._session.endpoint, cluster._session.head).admit("127.0.0.1")
        await page.open(f"{link.url}/#ticket={link.ticket}")
        async with async_client_for(cluster.http_url) as http, actors.open_background() as traffic:
            traffic.start_soon(keep_calling, lambda: http.post("/classify/predict", json={}), 20)
            nursery.start_soon(
                keep_calling, lambda: runtime.with_key(rooms, f"room-{random.randrange(40)}").say(), 6
            )
            await trio.sleep(options.seconds)
            await save(page, options.picture, 1280, _PICTURE_HEIGHT)
            with Image.open(options.picture) as picture:
                picture.convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(options.picture)
            if options.pages:
                options.pages.mkdir(exist_ok=True)
                await save_every_page(page, cluster, classifier, options.pages)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--pages", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    with tempfile.TemporaryDirectory() as temporary, open_browser(Path(temporary, "profile")) as browser:
        trio.run(main, parser.parse_args(), Path(temporary), Page(browser))
