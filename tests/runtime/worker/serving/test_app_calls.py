"""A replica's side of an ASGI app, called as the ingress calls it, on the in-memory network."""

from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial

import msgpack
import pytest
import trio

import actors
import runtime
from actors import wire
from actors._calls.duplex import WINDOW_BYTES
from actors.testing import open_network
from runtime.ingress._apps import APP_MESSAGE
from runtime.model.serving._request import pack_request
from runtime.worker.serving._asgi import with_app
from runtime.worker.serving._ingress_methods import ingress_methods
from tests.runtime.client.serving.stage import _Worker

REQUEST_TIMEOUT, DRAIN_TIMEOUT = 60, 30
_user = ContextVar("user", default="nobody")


class Site(actors.Actor):
    def __init__(self, notes):
        self._notes = notes

    @runtime.asgi
    def app(self):
        async def app(scope, receive, send):
            if scope["type"] != "lifespan":
                self._notes.append(f"{scope['path']} started")
                try:
                    await getattr(self, f"_{scope['path']}")(receive, send)
                except trio.Cancelled:
                    self._notes.append(f"cancelled at {trio.current_time():.0f}")
                    raise

        return app

    async def _reply(self, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def _overrun(self, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": memoryview(bytes(16)).cast("d")})

    async def _background(self, receive, send):
        await self._reply(receive, send)
        await trio.sleep(10 * REQUEST_TIMEOUT)
        self._notes.append("background done")

    async def _linger(self, receive, send):
        await receive()
        self._notes.append((await receive())["type"])
        await trio.sleep_forever()

    async def _linger_in_a_nursery(self, receive, send):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.sleep_forever)
            await self._linger(receive, send)

    async def _sleep(self, receive, send):
        await trio.sleep(10)
        await self._reply(receive, send)

    async def _log_in(self, receive, send):
        self._notes.append(_user.get())
        _user.set("somebody")
        await self._reply(receive, send)

    async def _give_up(self, receive, send):
        await receive()
        await receive()

    async def _read_once(self, receive, send):
        self._notes.append((await receive())["body"][:5])
        await trio.sleep_forever()

    async def _socket(self, receive, send):
        """Each message says how long to think after acknowledging it. "quiet" gets no answer at all."""
        await receive()
        await send({"type": "websocket.accept"})
        while text := (await receive()).get("text"):
            if text != "quiet":
                await send({"type": "websocket.send", "text": "ok"})
                await trio.sleep(float(text))


class Replica(wire.CallTarget):
    """Attempts go to the replicas in order."""

    def __init__(self, network):
        super().__init__(network.endpoint, "site", "site")
        self.network, self.notes, self.actors, self.channels = network, [], [], []

    async def add(self):
        host = await self.network.add_host(name := f"replica-{len(self.actors)}")
        interface, actor_host = wire.interface_of(Site), host.endpoint.actor_host
        methods = ingress_methods(interface)
        actor = wire.RunningActor(
            actor_host, interface, name, name, None, (), extra_methods=methods, grace=DRAIN_TIMEOUT
        )
        with wire.use_actor_host(actor_host):
            await host.supervisor.spawn(_Worker, actor, partial(with_app, partial(Site, self.notes)))
        location = wire.Location(host.endpoint.address, 1, 0, None, 100)
        self.actors.append(actor)
        self.channels.append(self.network.endpoint.open_channel(name, name, location))

    async def choose(self, attempts):
        return self.channels[attempts.count]

    def describe(self, class_name, scope):
        raise NotImplementedError

    async def begin(self, path, kind="http", more_body=False):
        """Make the call, and give it with a list that its items will join."""
        scope = {"type": kind, "method": "POST", "path": path, "client": None, "subprotocols": []}
        payload = pack_request("id", [], b"", (scope, more_body, REQUEST_TIMEOUT))
        call, items = wire.DuplexCall(self, APP_MESSAGE, payload, self.choose), []

        async def read():
            try:
                while (item := await call.receive()) is not None:
                    items.append((round(trio.current_time()), msgpack.unpackb(item)))
            except actors.ActorError as error:
                items.append(error)

        self.nursery.start_soon(read)
        await trio.sleep(0.01)
        return call, items


@asynccontextmanager
async def open_replica():
    async with open_network() as network, actors.open_background() as nursery:
        replica = Replica(network)
        replica.nursery = nursery
        await replica.add()
        yield replica


def message(text):
    return msgpack.packb({"type": "websocket.receive", "text": text})


async def test_input_stops_at_the_window_when_the_app_does_not_read(autojump_clock):
    async with open_replica() as replica:
        call, _ = await replica.begin("read_once", more_body=True)
        sent = 0
        with trio.move_on_after(10):
            while sent < 4 * WINDOW_BYTES:
                await call.send(msgpack.packb((bytes(10_000), True)))
                sent += 10_000
        assert 0.9 * WINDOW_BYTES < sent < 1.1 * WINDOW_BYTES


async def test_a_call_that_a_draining_replica_refuses_loses_none_of_its_input(autojump_clock):
    async with open_replica() as replica, actors.open_background() as nursery:
        await replica.add()
        await replica.begin("sleep")
        call, _ = await replica.begin("read_once", more_body=True)
        nursery.start_soon(call.send, msgpack.packb((b"first", True)))
        await trio.sleep(1)
        replica.actors[0].stop(actors.Stopped("supervisor"))
        await trio.sleep(1)
        assert replica.notes == ["sleep started", "read_once started", b"first"]


async def test_a_body_of_wide_items_cannot_pass_its_content_length(autojump_clock):
    async with open_replica() as replica:
        _, items = await replica.begin("overrun")
        assert "longer than its Content-Length" in str(items[-1])


async def test_a_request_is_not_touched_by_those_before_it(autojump_clock):
    async with open_replica() as replica:
        await replica.begin("log_in")
        await replica.begin("log_in")
        assert replica.notes == ["log_in started", "nobody"] * 2
        # The client's departure starts a timer, which must not cancel the next request in the same task.
        call, _ = await replica.begin("give_up")
        call.end_input()
        await trio.sleep(1)
        await replica.begin("background")
        await trio.sleep(11 * REQUEST_TIMEOUT)
        assert replica.notes[4:] == ["give_up started", "background started", "background done"]


async def test_losing_the_ingress_is_a_disconnect_and_spares_background_tasks(autojump_clock):
    async with open_replica() as replica:
        await replica.begin("background")
        await replica.begin("linger")
        replica.network.partition("replica-0")
        await trio.sleep(11 * REQUEST_TIMEOUT)
        _, _, disconnect, cancellation, background = replica.notes
        assert (disconnect, background) == ("http.disconnect", "background done")
        assert REQUEST_TIMEOUT < int(cancellation.split()[-1]) < 2 * REQUEST_TIMEOUT


async def test_a_request_whose_client_left_while_it_was_queued_does_not_run(autojump_clock, monkeypatch):
    for module in "duplex", "incoming":
        monkeypatch.setattr(f"actors._local.{module}.perf_counter", trio.current_time)
    async with open_replica() as replica:
        await replica.begin("sleep")
        call, _ = await replica.begin("linger")
        await replica.begin("reply")
        call.end_input()
        await trio.sleep(20)
        assert replica.notes == ["sleep started", "reply started"]


async def test_a_parked_call_leaves_the_load_of_both_sides_and_then_everything_is_as_before(autojump_clock):
    async with open_replica() as replica:
        [channel], mailbox = replica.channels, replica.actors[0].mailbox
        call, _ = await replica.begin("read_once", more_body=True)
        assert (channel.busy, channel.parked, mailbox.load) == (1, 0, 1)
        await trio.sleep(1.1)
        assert (channel.busy, channel.parked, mailbox.load, len(mailbox.unanswered)) == (0, 1, 0, 1)
        call.cancel()
        await trio.sleep(0.1)
        assert (channel.busy, channel.parked, channel.load, mailbox.load, mailbox.parked) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize(
    ("messages", "closed_at"),
    [([], 5), (["0", "0"], 11), (["12"], 15), (["quiet"], 25), (["0"] * 8, 25)],
    ids=["idle", "falls quiet", "still thinking", "owed an answer", "stays busy"],
)
async def test_a_drain_closes_a_socket_when_it_is_quiet_or_time_is_up(autojump_clock, messages, closed_at):
    async with open_replica() as replica:
        call, items = await replica.begin("socket", "websocket")
        replica.actors[0].stop(actors.Stopped("supervisor"))
        for text in messages:
            await trio.sleep(3)
            await call.send(message(text))
        await trio.sleep(DRAIN_TIMEOUT)
        assert items[-1] == (closed_at, {"type": "websocket.close", "code": 1012, "reason": ""})
        assert replica.notes == ["socket started"]


async def test_a_request_that_is_cancelled_inside_a_nursery_is_counted_as_cancelled(autojump_clock):
    async with open_replica() as replica:
        call, _ = await replica.begin("linger_in_a_nursery")
        [request] = replica.actors[0].mailbox.unanswered
        call.end_input()
        await trio.sleep(2 * REQUEST_TIMEOUT)
        assert request.answered
        assert request.cancelled
