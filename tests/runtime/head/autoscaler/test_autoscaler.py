"""The actor and the real scheduler, on the mock clock, with a pretend cloud."""

import itertools
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

import actors
from actors.wire import Address
from runtime import Settings
from runtime.autoscaler.providers import INSTANCE_LABEL, Instance, Invitation, NodeType, Provider
from runtime.head.autoscaler._announcer import TIP
from runtime.head.autoscaler._autoscaler import Autoscaler, AutoscalerSetup
from runtime.head.autoscaler._driver import terminate_all
from runtime.head.scheduling._scheduler import Scheduler
from runtime.head.storage._events import Journal, use_journal
from runtime.model._cluster_file import Policy
from runtime.model._needs import Needs
from runtime.model._providers import labels_of
from runtime.model._specs import NodeInfo
from runtime.services._scheduling import PlacementRequest, Refusal

SMALL = NodeType("small", {"CPU": 1}, max=3)
CLIENT = Address("ws://client:1")


class World(Provider):
    """The cloud, the head's membership and store, and a client's console."""

    def __init__(self, nursery):
        self.nursery = nursery
        self.expected_nodes = b""
        self.stopping = trio.Event()
        self.machines, self.members, self.answers = {}, {}, {}
        self.launches, self.terminations, self.events = [], [], []
        self.boot_seconds, self.call_seconds, self.replies_to_lose = 5, 0, 0
        self.broken_types = set()
        self.listing_works = self.leads = True
        self._keys = map(str, itertools.count())

    async def launch(self, node_type, key):
        self.launches.append(key)
        await trio.sleep(self.call_seconds)
        if node_type.name in self.broken_types:
            raise RuntimeError("out of stock")
        if key not in self.machines:
            self.machines[key] = node_type
            self.nursery.start_soon(self._boot, node_type, key)
        if self.replies_to_lose:
            self.replies_to_lose -= 1
            raise ConnectionResetError

    async def terminate(self, key):
        self.terminations.append(key)
        await trio.sleep(self.call_seconds)
        self.machines.pop(key, None)
        await self.lose(key)

    async def instances(self):
        if not self.listing_works:
            raise PermissionError("forbidden")
        found = [Instance(key, each.name) for key, each in self.machines.items()]
        await trio.sleep(self.call_seconds)
        return found

    async def _boot(self, node_type, key):
        await trio.sleep(self.boot_seconds)
        if key in self.machines:
            await self.join(key, node_type.resources, {**labels_of(node_type), INSTANCE_LABEL: key})

    async def join(self, id, resources, labels):
        self.members[id] = NodeInfo(Address("ws://node:1", id), 1, resources, "", id == "own", labels=labels)
        await self.scheduler.open_node(id, resources, labels)

    async def lose(self, id):
        self.members.pop(id, None)
        await self.scheduler.close_node(id)

    async def nodes(self):
        return [(each, "alive") for each in self.members.values()]

    async def check_epoch(self):
        if not self.leads:
            await trio.sleep_forever()

    async def read_expected_nodes(self):
        return self.expected_nodes

    async def put_expected_nodes(self, record):
        self.expected_nodes = record

    async def show(self, label, lines):
        self.events += [each.text for each in lines]

    @asynccontextmanager
    async def open_head(self, *types, own=None, events=True, scheduler=Scheduler, **options):
        self.members.clear()
        policy = Policy({each.name: each for each in types}, **options)
        scaling = AutoscalerSetup(policy, self if types else None, self.stopping)
        async with actors.open_supervisor(max_restarts=0) as supervisor:
            self.scheduler = await supervisor.spawn(scheduler)
            endpoint = SimpleNamespace(service=lambda *_: self)
            settings = Settings(scaling_events=events)
            head = SimpleNamespace(
                endpoint=endpoint, settings=settings, scheduler=self.scheduler, membership=self, store=self
            )
            self.autoscaler = await supervisor.spawn(Autoscaler, head, scaling)
            await self.join("own", own or {}, {})
            async with actors.open_background() as self.work:
                yield

    def ask(self, count=1, label="Model", wait_for_node=False, **resources):
        async def reserve(key):
            needs = Needs(resources, wait_for_node=wait_for_node)
            self.answers[key] = await self.scheduler.reserve(
                key, PlacementRequest(label, needs, console=CLIENT)
            )

        for _ in range(count):
            self.work.start_soon(reserve, next(self._keys))

    async def release_all(self):
        while self.answers:
            await self.scheduler.release(self.answers.popitem()[0])

    async def verdicts_after(self, seconds):
        await trio.sleep(seconds)
        return [each.verdict for each in (await self.autoscaler.report()).demands]

    @property
    def warnings(self):
        return [each for each in self.events if each.startswith("Warning")]


@pytest.fixture
async def world(autojump_clock, nursery):
    return World(nursery)


async def test_a_full_node_names_its_holders_once(autojump_clock, world):
    async with world.open_head(own={"CPU": 2}):
        world.ask(3, CPU=1)
        assert await world.verdicts_after(2) == ["busy"]
        assert world.events == []
        await trio.sleep(30)
        assert world.events == [
            "Warning: work that needs 1 CPU waits: what it needs is held by 2 x Model (1 CPU), "
            "and nothing can be launched",
            TIP,
        ]
        assert (await world.autoscaler.report()).notes == {"own": "runs 2 x Model"}


async def test_events_can_be_turned_off(autojump_clock, world):
    async with world.open_head(SMALL, events=False):
        world.ask(4, CPU=1)
        assert await world.verdicts_after(20) == ["capped"]
        assert world.events == []


async def test_waiting_behind_tasks_is_no_news(autojump_clock, world):
    async with (
        world.open_head(own={"CPU": 1}),
        world.scheduler.lease("lease", PlacementRequest("f", Needs({"CPU": 1})), 9) as words,
    ):
        await anext(words)
        world.ask(CPU=1)
        assert await world.verdicts_after(20) == ["busy"]
        assert world.events == []


async def test_infeasible_work_is_refused_unless_it_chose_to_wait(autojump_clock, world):
    async with world.open_head(SMALL):
        world.ask(GPU=1)
        world.ask(GPU=1, wait_for_node=True)
        assert await world.verdicts_after(1.5) == ["infeasible"]
        [demand], refusal = (await world.autoscaler.report()).demands, world.answers.pop("0").reason
        assert all("node type 'small' with 1 CPU, has no GPU" in each for each in (refusal, demand.note))
        assert "wait_for_node" in refusal and "wait_for_node" not in demand.note
        await world.join("by-hand", {"GPU": 1}, {})
        assert await world.verdicts_after(5) == []
        assert world.answers["1"].node == "by-hand"
        assert world.launches == world.events == []


async def test_a_boot_longer_than_the_idle_timeout_causes_no_churn_and_no_warning(autojump_clock, world):
    world.boot_seconds = 20
    async with world.open_head(SMALL, idle_timeout=1):
        world.ask(3, CPU=1)
        assert await world.verdicts_after(10) == ["launching"]
        assert len((await world.autoscaler.report()).pending) == 3
        assert await world.verdicts_after(30) == []
        assert (len(world.launches), world.terminations) == (3, [])
        assert world.events[:2] == ["Launching 3 nodes of type 'small' for work that needs 1 CPU.", TIP]
        assert all(each.startswith("Added") for each in world.events[2:]) and world.events[2:]


async def test_a_head_that_has_been_replaced_neither_launches_nor_terminates(autojump_clock, world):
    async with world.open_head(SMALL, NodeType("gpu", {"GPU": 1}), idle_timeout=1):
        world.ask(CPU=1)
        await trio.sleep(10)
        world.leads = False
        await world.release_all()
        world.ask(GPU=1)
        await trio.sleep(10)
        assert (len(world.launches), world.terminations) == (1, [])


async def test_work_that_lands_after_the_idle_check_keeps_its_node(autojump_clock, world):
    class Overtaken(Scheduler):
        async def close_if_empty(self, id: str) -> bool:
            world.answers["late"] = await self.reserve("late", PlacementRequest("Late", Needs({"CPU": 1})))
            return await super().close_if_empty(id)

    async with world.open_head(SMALL, idle_timeout=1, scheduler=Overtaken):
        world.ask(CPU=1)
        await trio.sleep(10)
        await world.release_all()
        await trio.sleep(10)
        assert [world.answers["late"].node] == list(world.machines)
        assert world.terminations == []


@pytest.mark.parametrize("lost", [1, 2])
async def test_lost_replies_and_a_slow_provider_leave_no_surplus(autojump_clock, world, lost):
    world.replies_to_lose, world.call_seconds, world.boot_seconds = lost, 3, 10
    async with world.open_head(SMALL):
        world.ask(CPU=1)
        assert await world.verdicts_after(50) == []
        assert world.launches[0] == world.launches[1]
        assert len(set(world.launches)) == lost
        assert len(world.machines) == 1


async def test_a_provider_that_hangs_delays_no_verdict(autojump_clock, world):
    world.call_seconds = 10_000
    async with world.open_head(SMALL):
        world.ask(CPU=1)
        world.ask(GPU=1)
        assert await world.verdicts_after(1.5) == ["launching"]
        assert isinstance(world.answers["1"], Refusal)


async def test_up_to_zero_up_again_then_the_cap_then_failures(autojump_clock, world):
    async with world.open_head(SMALL, idle_timeout=5):
        for count, verdicts in (3, []), (4, ["capped"]):
            world.ask(count, CPU=1)
            assert await world.verdicts_after(2) == ["launching"]
            assert await world.verdicts_after(10) == verdicts
            assert len(world.machines) == 3
            for _ in range(2):
                await world.release_all()
                await trio.sleep(5)
            assert world.machines == {}
        assert (await world.autoscaler.report()).failed == []
        world.broken_types.add("small")
        world.ask(CPU=1)
        assert await world.verdicts_after(50) == ["provider_failing"]
        assert len(set(world.launches)) == 6 + 4  # after 0, 5, 15 and 35 seconds
        assert "out of stock" in (await world.autoscaler.report()).failed[-1].reason
        capped, failing = world.warnings
        assert "node type 'small' is at its max of 3; what it needs is held by 3 x Model" in capped
        assert "'small' is failing (the launch failed: RuntimeError: out of stock)" in failing
        assert world.events.count(TIP) == 1
        world.broken_types.clear()
        assert await world.verdicts_after(40) == []


async def test_a_cap_that_an_idle_node_is_about_to_lift_is_no_news(autojump_clock, world):
    async with world.open_head(SMALL, NodeType("gpu", {"GPU": 1}), max_nodes=1, idle_timeout=6):
        world.ask(CPU=1)
        await trio.sleep(7)
        await world.release_all()
        world.ask(GPU=1)
        assert await world.verdicts_after(5) == ["capped"]
        assert await world.verdicts_after(8) == []
        assert world.warnings == []


@pytest.mark.parametrize("runs_tasks", [True, False])
async def test_a_cap_is_news_only_if_an_actor_keeps_the_node(autojump_clock, world, runs_tasks):
    async with world.open_head(SMALL, NodeType("gpu", {"GPU": 1}), max_nodes=1):
        await world.scheduler.reserve(
            "holder", PlacementRequest("Holder", Needs({"CPU": 1}), runs_tasks=runs_tasks)
        )
        world.ask(GPU=1)
        assert await world.verdicts_after(10) == ["capped"]
        assert len(world.warnings) == (not runs_tasks)


async def test_another_type_is_tried_with_no_warning(autojump_clock, world):
    world.broken_types.add("small")
    async with world.open_head(SMALL, NodeType("large", {"CPU": 8})):
        world.ask(CPU=1)
        assert await world.verdicts_after(10) == []
        assert [each.name for each in world.machines.values()] == ["large"]
        assert world.warnings == []


async def test_a_node_that_never_joins_is_given_up(autojump_clock, world):
    world.boot_seconds = 10_000
    async with world.open_head(SMALL, boot_timeout=10):
        world.ask(CPU=1)
        assert await world.verdicts_after(13) == ["provider_failing"]
        assert world.terminations == world.launches
        assert "boot_timeout (10 s)" in (await world.autoscaler.report()).failed[0].reason


async def test_nothing_is_launched_until_the_provider_can_list(autojump_clock, world):
    world.listing_works = False
    async with world.open_head(SMALL):
        world.ask(CPU=1)
        assert await world.verdicts_after(20) == ["provider_failing"]
        assert world.launches == []
        world.listing_works = True
        assert await world.verdicts_after(10) == []


async def test_the_minimum_holds_until_the_cluster_stops(autojump_clock, world):
    async with world.open_head(NodeType("small", {"CPU": 1}, min=2, max=2), idle_timeout=1):
        await trio.sleep(10)
        dead, survivor = world.machines
        await world.lose(dead)
        await trio.sleep(20)
        assert (len(world.machines), world.terminations) == (2, [dead])
        assert (await world.autoscaler.report()).notes[survivor] == "kept for min = 2"
        world.stopping.set()
        await terminate_all(world)
        await trio.sleep(20)
        assert (world.machines, len(world.launches)) == ({}, 3)


async def test_capacity_is_held_while_it_is_requested(autojump_clock, world):
    async with world.open_head(SMALL, own={"CPU": 1}, idle_timeout=1):
        with trio.move_on_after(20):
            await world.autoscaler.hold_capacity(Needs({"CPU": 1}).shape, 3, CLIENT)
        assert (len(world.machines), world.terminations) == (2, [])
        await trio.sleep(2)
        assert world.machines == {}


async def test_a_new_head_adopts_instances_and_waits_for_the_nodes_that_it_had(autojump_clock, world):
    async with world.open_head(SMALL):
        await world.join("by-hand", {"GPU": 1}, {})
        await world.join("never-back", {"disk": 1}, {})
        world.ask(CPU=1)
        await trio.sleep(10)
    returning = [each for id, each in world.members.items() if id not in ("own", "never-back")]
    world.answers.clear()
    async with world.open_head(SMALL, idle_timeout=1):
        for name in "CPU", "GPU", "disk", "typo":
            world.ask(**{name: 1})
        await trio.sleep(8)
        assert list(world.answers) == ["4"]
        for each in returning:
            await world.join(each.id, each.resources, each.labels)
        assert await world.verdicts_after(3) == []
        assert {key for key, each in world.answers.items() if isinstance(each, Refusal)} == {"3", "4"}
        await world.release_all()
        await trio.sleep(3)
        assert len(world.launches) == 1
        assert world.terminations == world.launches


async def test_launches_failures_and_terminations_are_events_without_the_token(
    autojump_clock, world, tmp_path, caplog
):
    async def refuse(node_type, key):
        raise RuntimeError(f"cannot run with RUNTIME_TOKEN={world.invitation.token}")

    world.open(Invitation("ws://head:1", "hunter2"))
    world.launch = refuse
    with use_journal(Journal(tmp_path, 10_000)) as journal:
        async with world.open_head(SMALL):
            world.ask(CPU=1)
            await trio.sleep(3)
            report = await world.autoscaler.report()
    [key] = world.terminations
    reason = "the launch failed: RuntimeError: cannot run with RUNTIME_TOKEN=***"
    assert [(each.kind, each.level, each.subject, each.text) for each in journal.events] == [
        ("scaling", "info", key, f"launching instance {key}"),
        ("scaling", "warning", "small", f"instance {key} failed: {reason}"),
        ("scaling", "info", key, f"terminating instance {key}"),
    ]
    assert "hunter2" not in f"{report}{caplog.text}"
