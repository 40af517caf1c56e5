"""Clusters of real processes whose parts a test can kill and bring back."""

import os
import signal
import threading
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from urllib.parse import urlsplit

import psutil
import trio

import runtime
from actors.wire import parse_url
from runtime.base._home import Home
from runtime.client.observe._survey import survey
from runtime.launch._starter import open_daemon
from runtime.model._daemons import HeadSpec, NodeSpec
from runtime.model._store_url import PostgresUrl


class Rig:
    def __init__(self, home, settings, stack, store=None):
        self.home = home
        self.settings = settings
        self.store = store and PostgresUrl(store)
        self.token = home.ensure_token()
        self.url = None
        self.head = None
        self.nodes = []
        self._stack = stack
        self._common = {
            "home": str(home.path),
            "tethered": True,
            "temporary_home": False,
            "host": "127.0.0.1",
        }

    async def start_head(self):
        head = await self._stack.enter_async_context(open_daemon("head", self.home))
        port = parse_url(self.url)[1] if self.url else 0
        self.url = await head.configure(
            HeadSpec(**self._common, ports=(port,), settings=self.settings, store=self.store)
        )
        self.head = head.process

    async def kill_head(self):
        self.head.kill()
        await self.head.wait()

    async def add_node(self, resources, labels=None):
        node = await self._stack.enter_async_context(open_daemon("node", self.home))
        spec = NodeSpec(
            **self._common,
            ports=(0,),
            head_url=self.url,
            token=self.token,
            resources=resources,
            labels=labels or {},
            beside_head=not self.nodes,
        )
        await node.configure(spec)
        self.nodes.append(node.process)
        return node.process

    def connect(self):
        return runtime.connect(self.url, token=self.token)


@asynccontextmanager
async def open_rig(path, *nodes, store=None, **settings):
    """A head, and a node for each mapping of resources. `store` is the URL of a Postgres database."""
    settings.setdefault("ingress_processes", 1)  # The default depends on the machine.
    async with AsyncExitStack() as stack:
        rig = Rig(Home(path), runtime.Settings(**settings), stack, store)
        await rig.start_head()
        for resources in nodes:
            await rig.add_node(resources)
        yield rig


@contextmanager
def rig_in_thread(path, *nodes, **settings):
    """For a fixture that outlasts a test's event loop."""
    started, finished = Future(), threading.Event()

    async def run():
        async with open_rig(path, *nodes, **settings) as rig:
            # Their processes would otherwise look like the first test's leaks.
            async with rig.connect() as connected:
                for node in (await connected.status()).nodes:
                    await knock(node.http_url)

                async def every_ingress_runs():
                    return len(await ingress_pids(connected)) == len(nodes) * rig.settings.ingress_processes

                await eventually(every_ingress_runs)
            started.set_result(rig)
            await trio.to_thread.run_sync(finished.wait)

    def main():
        try:
            trio.run(run)
        except BaseException as error:
            started.set_exception(error)

    thread = threading.Thread(target=main)
    thread.start()
    try:
        yield started.result()
    finally:
        finished.set()
        thread.join()


async def eventually(condition, seconds=30):
    """Poll a plain or async function of facts outside this process, and return its first true result."""
    with trio.fail_after(seconds):
        while True:
            result = condition()
            if result := (await result if hasattr(result, "__await__") else result):
                return result
            await trio.sleep(0.02)


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def wait_gone(*pids):
    await eventually(lambda: not any(map(is_alive, pids)))


def sigkill(pid):
    os.kill(pid, signal.SIGKILL)


def walk(branches):
    for branch in branches:
        yield branch
        yield from walk(branch.children)


async def knock(http_url):
    """A connection starts a node's ingress."""
    url = urlsplit(http_url)
    await (await trio.open_tcp_stream(url.hostname, url.port)).aclose()


async def ingress_pids(cluster):
    return [branch.pid for branch in walk(await survey(cluster._session)) if branch.label == "Ingress"]
