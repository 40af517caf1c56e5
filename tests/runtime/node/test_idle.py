"""Idle workers and replicas are left alone, and their troubles are still found in time."""

import math
from collections import Counter
from itertools import product
from types import SimpleNamespace

import pytest
import trio

import actors
from actors._remote.endpoint import open_endpoints
from actors._transport.network import parse_url
from actors.testing._pipes import Pipe
from actors.testing.wire import HostNetwork
from actors.wire import target_of
from runtime import Settings
from runtime.cli._status import describe_status
from runtime.testing._machines import current_process
from tests.runtime.scripted import Tally, scripted

SETTINGS = Settings()
SETTLING_SECONDS = 8


class Sick(Tally):
    async def fall_sick_after(self, seconds: float) -> None:
        self.sick_at = trio.current_time() + seconds

    def check_health(self) -> bool:
        return trio.current_time() < getattr(self, "sick_at", float("inf"))


class Peer(Tally):
    async def greet(self, other: "Peer") -> int:
        return await other.add()


class Steps(trio.abc.Instrument):
    """Counts how often each process runs."""

    def __init__(self):
        self.counts = Counter()

    def before_task_step(self, task):
        self.counts[task.context.get(current_process)] += 1


async def replica_ids(cluster):
    [deployment] = (await cluster.status()).deployments
    return {each.id for each in deployment.replicas if each.state == "running"}


def process_of(stage, id):
    [process] = [each for each in stage.world.workers() if each.worker.startswith(f"{id}.")]
    return process


@scripted
async def test_an_idle_worker_does_not_run_and_a_replica_only_keeps_its_pulse(stage, cluster):
    ref, handle = await cluster.spawn(Tally), await cluster.deploy(Tally)
    assert await ref.add() == await handle.add() == 1
    worker = process_of(stage, (await actors.info(ref)).id)
    replica = process_of(stage, *await replica_ids(cluster))
    await trio.sleep(SETTLING_SECONDS)
    trio.lowlevel.add_instrument(steps := Steps())
    await trio.sleep(18)
    assert (steps.counts[worker], steps.counts[replica]) == (0, 12)
    await trio.sleep(12)  # That takes in the check of its link.
    trio.lowlevel.remove_instrument(steps)
    assert 0 < steps.counts[worker] < 20
    assert await ref.add() == await handle.add() == 2


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
@scripted
async def test_an_idle_caller_learns_of_a_lost_node_before_its_next_message(stage, cluster, fault):
    ref = await cluster.spawn(Tally, restart="permanent")
    await ref.add()
    machine = await stage.machine_of(ref)
    await trio.sleep(SETTLING_SECONDS)
    with stage.fault(fault, machine):
        await trio.sleep(SETTINGS.node_timeout + 2)
        with trio.fail_after(0.5):
            await actors.tell(ref.add)
            assert await ref.add() == 2


@scripted
async def test_a_call_after_a_rest_waits_for_a_frozen_worker_but_not_for_an_unreachable_one(stage, cluster):
    ref = await cluster.spawn(Tally)
    await ref.add()
    worker = process_of(stage, (await actors.info(ref)).id)
    await trio.sleep(SETTLING_SECONDS)
    worker.pause()
    with trio.move_on_after(25):
        await ref.node()
        pytest.fail("it answered")
    worker.resume()
    assert await ref.add() == 2
    await trio.sleep(SETTLING_SECONDS)
    bound = SETTINGS.unreachable_timeout + 2
    with (
        stage.fault("cut from client", worker.machine),
        trio.fail_after(bound),
        pytest.raises(actors.ActorUnreachable),
    ):
        await ref.add()


@pytest.mark.parametrize("fault", ["worker frozen", "cut from client"])
@scripted
async def test_an_idle_router_sets_a_silent_replica_aside(stage, cluster, fault):
    handle = await cluster.deploy(Tally, replicas=2)
    worker = process_of(stage, min(await replica_ids(cluster)))

    async def check_that_one_answers():
        await trio.sleep(SETTINGS.silence_timeout)
        with trio.fail_after(0.1):
            assert len({await handle.node() for _ in range(12)}) == 1

    for phase in 0.1, 0.5, 0.9, 1.3:
        await trio.sleep(SETTLING_SECONDS)
        assert len({await handle.node() for _ in range(12)}) == 2
        await trio.sleep(SETTLING_SECONDS + phase)
        if fault == "worker frozen":
            worker.pause()
            await check_that_one_answers()
            worker.resume()
        else:
            with stage.fault(fault, worker.machine):
                await check_that_one_answers()


@scripted
async def test_an_idle_replica_that_freezes_is_replaced_after_its_stall_timeout(stage, cluster):
    await cluster.deploy(Tally)
    before = await replica_ids(cluster)
    await trio.sleep(SETTLING_SECONDS)
    process_of(stage, *before).pause()
    await trio.sleep(SETTINGS.stall_timeout)
    assert await replica_ids(cluster) == before
    await trio.sleep(2.6)
    assert not await replica_ids(cluster) & before


@pytest.mark.parametrize("age", [0, SETTLING_SECONDS])
@scripted
async def test_the_status_shows_a_replica_as_not_answering_while_it_is_frozen(stage, cluster, age):
    await cluster.deploy(Tally, name="m", replicas=2)
    ids = await replica_ids(cluster)
    await trio.sleep(age)
    process = process_of(stage, id := min(ids))
    for _ in range(2):
        process.pause()
        await trio.sleep(1.9)
        assert (await cluster.status()).deployments[0].state == "ready"
        await trio.sleep(3)
        rows = [" ".join(line.split()) for line in describe_status(await cluster.status())]
        assert f"m degraded 2/2 m({id[:6]}) is not answering; see `runtime inspect {id[:6]}`" in rows
        assert [row.split()[1] for row in rows if " not answering " in row] == [id[:6]]
        process.resume()
        await trio.sleep(1)
        [deployment] = (await cluster.status()).deployments
        assert (deployment.state, deployment.note) == ("ready", None)
    await trio.sleep(2 * SETTINGS.stall_timeout)
    assert await replica_ids(cluster) == ids


@scripted
async def test_an_idle_replica_still_reports_its_first_request_and_its_own_checks(stage, cluster):
    handle = await cluster.deploy(Tally)
    await trio.sleep(SETTLING_SECONDS)
    async with actors.open_background() as nursery:
        nursery.start_soon(handle.hang)
        await trio.sleep(0.5)
        assert (await cluster.status()).deployments[0].replicas[0].ongoing == 1
    await cluster.undeploy("Tally")

    await (await cluster.deploy(Sick)).fall_sick_after(20)
    before = await replica_ids(cluster)
    await trio.sleep(20.9)
    assert await replica_ids(cluster) == before
    await trio.sleep(0.7)
    assert not await replica_ids(cluster) & before


@scripted
async def test_a_worker_frees_the_link_of_an_idle_caller_that_has_vanished(stage, cluster):
    ref = await cluster.spawn(Tally, detached=True, name="t")
    await ref.add()
    machine, client = await stage.machine_of(ref), cluster._session.endpoint.address
    id = (await actors.info(ref)).id
    [endpoint] = [each for each in open_endpoints if each.address.id == f"{id}.1"]
    await trio.sleep(SETTLING_SECONDS)
    with stage.fault("cut from client", machine):
        assert endpoint.reconnector_of(client) is not None
        await trio.sleep(3 * SETTINGS.unreachable_timeout)
        assert endpoint.reconnector_of(client) is None


@pytest.mark.parametrize("seconds", [0, 0.05, 0.5, 30])
@scripted
async def test_a_link_that_is_cut_while_it_rests_delays_no_call(stage, cluster, seconds):
    ref = await cluster.spawn(Tally)
    await ref.add()
    address = target_of(ref).location.address
    await trio.sleep(SETTLING_SECONDS)
    cluster._session.endpoint.reconnector_of(address).link.websocket.scope.cancel()
    await trio.sleep(seconds)
    with trio.fail_after(0.2):
        assert await ref.add() == 2


@pytest.fixture
def firewall(monkeypatch):
    """Between machines, a connection that has been idle for `firewall.seconds` silently loses all."""
    firewall, last_used, put = SimpleNamespace(seconds=math.inf), {}, Pipe.put

    def put_unless_forgotten(pipe, data):
        now = trio.current_time()
        if not pipe._delay() or now - last_used.get(pipe, now) < firewall.seconds:
            last_used[pipe] = now
            put(pipe, data)

    monkeypatch.setattr(Pipe, "put", put_unless_forgotten)
    return firewall


@scripted
async def test_a_firewall_does_not_forget_a_resting_connection(stage, cluster, firewall):
    firewall.seconds = 35
    one, other = [await cluster.spawn(Peer, resources={"CPU": 3}) for _ in range(2)]
    assert await one.greet(other) == await other.greet(one) == 1
    await trio.sleep(70)
    with trio.fail_after(0.1):
        assert await one.greet(other) == await one.add() == 2


@scripted
async def test_a_caller_behind_a_forgetful_nat_keeps_its_link(stage, cluster, firewall, monkeypatch):
    firewall.seconds, connect = 20, HostNetwork.connect

    async def connect_unless_to_client(network, url):
        if "client" in url:
            await trio.sleep_forever()
        return await connect(network, url)

    monkeypatch.setattr(HostNetwork, "connect", connect_unless_to_client)
    ref = await cluster.spawn(Tally)
    await ref.add()
    await trio.sleep(90)
    with trio.fail_after(SETTINGS.silence_timeout + 2):
        assert await ref.add() == 2


@scripted
async def test_a_link_outlasts_refusals_for_less_than_its_timeout(stage, cluster, monkeypatch):
    one, other = [await cluster.spawn(Peer, resources={"CPU": 3}) for _ in range(2)]
    await one.greet(other)
    stage.simulated.head.kill()  # It would report that the peer is alive.
    connect, heals_at = HostNetwork.connect, trio.current_time() + SETTINGS.unreachable_timeout - 0.8

    async def connect_unless_refused(network, url):
        ends = {host.partition("-")[0] for host in (network._host, parse_url(url)[0])}
        if ends == {"a", "b"} and trio.current_time() < heals_at:
            raise ConnectionRefusedError
        return await connect(network, url)

    monkeypatch.setattr(HostNetwork, "connect", connect_unless_refused)
    for near, far in product(stage.world.living("a"), stage.world.living("b")):
        stage.world.links.cut(near.name, far.name)
    assert await one.greet(other) == 2
    assert 0 <= trio.current_time() - heals_at < 0.6
