"""The faults. Each is a method that does its harm, waits, and repairs what an operator would."""

from contextlib import suppress
from functools import partial

import trio

import actors
from actors._remote.endpoint import open_endpoints
from actors._transport.messages import CALL_REQUEST
from actors.wire import ChangeNotifier, parse_url
from runtime.testing._machines import Process, current_process
from tests.simulation.history import MEMORY, Fault, Gone, Harmed, record
from tests.simulation.site import Site

KINDS = {
    "kill_worker": 3,
    "kill_node": 2,
    "power_off_node": 1,
    "drain_node": 1,
    "kill_client": 1,
    "interrupt_client": 1,
    "restart_head": 4,
    "pause_worker": 2,
    "pause_node": 2,
    "pause_client": 1,
    "pause_head": 1,
    "partition": 3,
    "isolate": 2,
    "slow_link": 2,
    "cut_connections": 2,
    "lose_control_message": 3,
    "repeat_control_message": 2,
    "crash_head_actor": 3,
    "crash_agent_actor": 2,
    "take_client_port": 1,
    "sicken_node": 2,
}
"""With their weights."""
KINDS_BY_ROLE = {
    "keyed": {"kill_store": 5, "pause_store": 4, "kill_owner": 6, "pause_owner": 6, "isolate_owner": 4},
    "http": {"kill_own_worker": 4, "drain_node": 10},
    "envs": {"kill_own_worker": 6, "trouble_installer": 10},
    "gpu": {"crash_head_actor": 15},
}
"""These are added when the workload has that role."""

_CONTROL_SERVICES = ("agent", "controller", "directory", "head", "membership", "scheduler", "worker")
_CORE = ("Store", "Scheduler", "Membership", "ClientLeases", "Directory", "Controller")
_ROUTINE = ("heartbeat", "brief_heartbeat", "find_strays", "introduce")


class Faults:
    def __init__(self, cluster: Site, clients: list[Process]) -> None:
        self.cut_off: set[str] = set()
        """The machines that have had no way to a head at some time."""
        self._cluster = cluster
        self._clients = clients
        self._world = cluster.world
        self._links = cluster.world.links
        self._random = cluster.world.random
        self._beat = cluster.settings.heartbeat_interval
        self._machines = [*cluster.head_machines, *cluster.nodes, *(client.machine for client in clients)]
        self._eavesdroppers = []
        self._owner_watchers = []
        self._heard = ChangeNotifier()

    async def inject(self, kind: str, delay: float) -> None:
        await trio.sleep(delay)
        if self._random.random() < 0.5:
            # The middle of a start, a stop or a rollout is where a fault is most likely to find a flaw.
            await self._next_control_call(lambda channel, message, *_: message.name not in _ROUTINE)
            await self._mid_flight()
        await getattr(self, kind)()

    def overhear(self, channel, kind, message, *rest) -> None:
        """Called with every message that any process sends."""
        if self._owner_watchers and kind == CALL_REQUEST:
            workers = self._world.workers()
            if message.name == "exchange":
                self._note_owners("commit", [each for each in workers if each is current_process.get()])
            elif message.name == "write":
                self._note_owners("turn", [e for e in workers if e.worker.startswith(channel.actor_id)])
        if self._eavesdroppers and kind == CALL_REQUEST and channel.actor_id in _CONTROL_SERVICES:
            listeners, self._eavesdroppers = self._eavesdroppers, []
            unsatisfied = [each for each in listeners if not each(channel, message, *rest)]
            self._eavesdroppers += unsatisfied
            self._heard.notify()

    async def kill_worker(self):
        if worker := self._pick("kill_worker", self._world.workers(), "killed"):
            worker.kill()

    async def kill_own_worker(self):
        """The ingress, or the environment agent."""
        if worker := self._pick("kill_own_worker", self._cluster.own_workers, "killed"):
            worker.kill()

    async def crash_agent_actor(self):
        """The agent's process lives on. Half of the time the head is down, and hears of it only later."""
        if agent := self._pick("crash_agent_actor", self._unhurt(self._cluster.nodes.values()), "killed"):
            async with trio.open_nursery() as nursery:
                if self._random.random() < 0.5:
                    nursery.start_soon(self.restart_head)
                    await self._mid_flight()
                _supervise(agent, self._replace)
                crash_actor(agent, "Agent")

    async def crash_head_actor(self):
        """The head's core restarts in its process, and reads its store slowly."""
        if head := self._pick("crash_head_actor", self._unhurt([self._cluster.head])):
            self._cluster.disk_seconds = self._random.choice((0.1, 0.5, 1)) * self._beat
            _supervise(head, self._cluster.replace_head)
            crash_actor(head, self._random.choice(_CORE))
            await trio.sleep(10 * self._cluster.disk_seconds)
            self._cluster.disk_seconds = 0

    async def sicken_node(self):
        if agent := self._pick("sicken_node", self._cluster.nodes.values(), "killed"):
            await self._afflict(self._cluster.sickness, agent.machine, "cannot fork", "exits")

    async def trouble_installer(self):
        if agent := self._pick("trouble_installer", self._cluster.nodes.values()):
            await self._afflict(self._cluster.installers, agent.machine, "slow", "failing", "killed")

    async def kill_node(self):
        if agent := self._pick("kill_node", self._cluster.nodes.values(), "killed"):
            agent.kill()
            await self._a_while()
            self._replace(agent)

    async def power_off_node(self):
        """Unlike a killed process, a machine with no power closes no socket and refuses nobody."""
        if agent := self._pick("power_off_node", self._cluster.nodes.values(), "killed"):
            await self._sever([agent.machine], self._machines, agent.kill)
            self._replace(agent)

    async def drain_node(self):
        if agent := self._pick("drain_node", self._cluster.nodes.values(), "drained"):
            self._cluster.stop_requests[agent.machine].set()
            # An ingress gives its balancers several seconds of notice.
            with trio.move_on_after((40 if self._cluster.has_ingresses else 10) * self._beat):
                await agent.wait()
            if agent.alive:
                _note_harm("killed", agent)
                agent.kill()
            self._replace(agent)

    async def kill_client(self):
        if client := self._pick("kill_client", self._clients, "killed"):
            client.kill()
            record(MEMORY, Gone(client.name))

    async def take_client_port(self):
        """A client dies, and a program that speaks another protocol has its port before the head looks."""
        listening = [each for each in self._clients if any(each.name in at for at in self._links.listeners)]
        if client := self._pick("take_client_port", listening, "killed"):
            [port] = [port for host, port in self._links.listeners if host == client.name]
            client.kill()
            record(MEMORY, Gone(client.name))
            self._world.start(
                client.name, partial(be_a_stranger, port, self._random.choice((b"", b"SSH-2.0\r\n")))
            )

    async def interrupt_client(self):
        """As Ctrl-C: it is cancelled wherever it stands, and cleans up."""
        if client := self._pick("interrupt_client", self._clients, "killed"):
            client.scope.cancel()

    async def restart_head(self):
        if head := self._pick("restart_head", [self._cluster.head]):
            await self._restart(head)

    async def pause_worker(self):
        if worker := self._pick("pause_worker", self._world.workers(), "cut off"):
            await self._pause([worker])

    async def pause_node(self):
        """Either the whole machine freezes, or only its agent."""
        if agent := self._pick("pause_node", self._cluster.nodes.values(), "cut off"):
            await self._pause(self._random.choice(([agent], self._world.living(agent.machine))))

    async def pause_client(self):
        if client := self._pick("pause_client", self._clients):
            await self._pause([client])

    async def pause_head(self):
        if head := self._pick("pause_head", [self._cluster.head]):
            await self._pause([head])

    async def kill_store(self):
        await self._next_owner()
        if store := self._pick("kill_store", filter(None, [self._cluster.keys.process])):
            store.kill()

    async def pause_store(self):
        await self._next_owner()
        if store := self._pick("pause_store", filter(None, [self._cluster.keys.process])):
            await self._pause([store])

    async def kill_owner(self):
        if owner := self._pick("kill_owner", await self._next_owner(), "killed"):
            owner.kill()

    async def pause_owner(self):
        """Its agent freezes for longer, so that its keys move and it then runs beside their new owner."""
        if owner := self._pick("pause_owner", await self._next_owner()):
            for process in (paused := [owner, self._cluster.nodes[owner.machine]]):
                _note_harm("cut off", process)
                process.pause()
            for process, beats in zip(paused, (self._random.uniform(3, 8), 1), strict=True):
                await trio.sleep(beats * self._beat)
                process.resume()

    async def isolate_owner(self):
        """It loses the head and the store, and callers can still reach it."""
        if owner := self._pick("isolate_owner", await self._next_owner()):
            await self._sever([owner.machine], self._cluster.head_machines)

    async def partition(self):
        one, other = self._pick_pair("partition")
        await self._sever([one], [other])

    async def isolate(self):
        """Split the machines in two."""
        side = self._random.sample(self._machines, self._random.choice((1, 1, 2)))
        record(MEMORY, Fault("isolate", " ".join(side)))
        await self._sever(side, [machine for machine in self._machines if machine not in side])

    async def slow_link(self):
        pair = frozenset(self._pick_pair("slow_link"))
        self._links.delays[pair] = delay = self._random.choice((0.1, 0.3, 1, 3)) * self._beat
        self._note_troubled(pair)
        if delay >= self._beat:
            self._note_cut_off(pair)
        await self._a_while()
        self._links.delays.pop(pair, None)
        await trio.sleep(delay)

    async def cut_connections(self):
        """Reset every connection of one process. The frames that were not acknowledged are sent again."""
        if process := self._pick("cut_connections", self._world.living()):
            record(MEMORY, Harmed(process.machine, "troubled"))
            for other in self._world.living():
                self._links.cut(process.name, other.name)

    async def lose_control_message(self):
        """A link is given up with a request or its reply on the way, as at the end of a long partition."""
        found = []

        def note(channel, message, *rest):
            if message.name in _ROUTINE or not hasattr(channel.outgoing._carrier, "peer"):
                return False
            found.append((current_process.get(), channel.outgoing._carrier, message.name))
            return True

        await self._next_control_call(note)
        await self._mid_flight()
        for sender, link, name in found:
            if not sender.switch.paused:
                record(MEMORY, Fault("lose_control_message", f"{name} from {sender.name}"))
                for machine in sender.machine, parse_url(link.peer.url)[0].partition("-")[0]:
                    record(MEMORY, Harmed(machine, "troubled"))
                link.close("the simulation lost a message")

    async def repeat_control_message(self):
        def repeat(channel, message, *rest):
            if message.idempotent and message.name not in _ROUTINE:
                record(MEMORY, Fault("repeat_control_message", f"{message.name} to {channel.actor_id}"))
                channel.send(CALL_REQUEST, message, *rest)
                return True
            return False

        await self._next_control_call(repeat)

    async def _next_control_call(self, is_satisfied):
        self._eavesdroppers.append(is_satisfied)
        with trio.move_on_after(2 * self._beat):
            await self._heard.wait_until(lambda: is_satisfied not in self._eavesdroppers)
            return
        if is_satisfied in self._eavesdroppers:
            self._eavesdroppers.remove(is_satisfied)

    async def _next_owner(self):
        """Return a replica, if any, that is just starting a turn, or has a batch on its way to the store."""
        self._owner_watchers.append((self._random.choice(("turn", "commit")), owners := []))
        with trio.move_on_after(2 * self._beat):
            await self._heard.wait_until(lambda: owners)
        await self._mid_flight()
        return owners

    def _note_owners(self, moment, found):
        for wanted, owners in self._owner_watchers:
            if wanted == moment:
                owners += found
        self._owner_watchers = [each for each in self._owner_watchers if not each[1]]
        self._heard.notify()

    async def _mid_flight(self):
        await trio.sleep(self._random.choice((0, 0.5, 1, 1, 1.5, 3)) * self._links.default_delay)

    async def _a_while(self):
        """Shorter than any limit, or about as long as some, or longer than all."""
        [beats] = self._random.choices(((0, 1), (1, 4), (3, 6), (6, 9)), (3, 3, 3, 1))
        await trio.sleep(self._random.uniform(*beats) * self._beat)

    def _pick(self, kind, processes, how="troubled"):
        living = [each for each in processes if each.alive]
        if not living:
            return None
        process = self._random.choice(living)
        record(MEMORY, Fault(kind, f"{process.name} {process.worker or ''}".strip()))
        _note_harm(how, process)
        return process

    def _unhurt(self, processes):
        """A supervisor rightly gives up after a few crashes, so each process gets only one."""
        return [each for each in processes if not hasattr(each, "lost_an_actor") and not each.switch.paused]

    async def _afflict(self, afflictions, machine, *kinds):
        if machine not in afflictions:
            afflictions[machine] = self._random.choice(kinds)
            await self._a_while()
            del afflictions[machine]

    def _pick_pair(self, kind):
        pair = self._random.sample(self._machines, 2)
        record(MEMORY, Fault(kind, " ".join(pair)))
        return pair

    async def _restart(self, head):
        head.kill()
        await self._a_while()
        self._cluster.replace_head(head)

    def _replace(self, agent):
        if self._cluster.nodes[agent.machine] is agent:
            self._cluster.start_node(agent.machine)

    def _note_troubled(self, pair):
        for machine in sorted(pair):
            record(MEMORY, Harmed(machine, "cut off" if self._has_a_head(pair) else "troubled"))

    def _note_cut_off(self, pair):
        if self._has_a_head(pair):
            self.cut_off |= pair

    def _has_a_head(self, pair):
        return not pair.isdisjoint(self._cluster.head_machines)

    async def _pause(self, processes):
        for process in processes:
            process.pause()
        await self._a_while()
        for process in processes:
            process.resume()

    async def _sever(self, side, other_side, then=lambda: None):
        pairs = self._links.sever(side, other_side)
        for pair in pairs:
            self._note_troubled(pair)
            self._note_cut_off(pair)
        then()
        await self._a_while()
        self._links.heal(pairs)


def _note_harm(how: str, process: Process) -> None:
    record(MEMORY, Harmed(process.worker or process.machine, how))


def _supervise(daemon: Process, replace) -> None:
    """A daemon exits if one of its actors crashes while it starts or stops. It is then started again."""
    daemon.on_exit.append(lambda: daemon.code == 1 and replace(daemon))


def crash_actor(process: Process, class_name: str) -> None:
    """Kill one of the runtime's own actors, and leave its process running."""
    process.lost_an_actor = True
    for endpoint in open_endpoints:
        if endpoint.network is process.network:
            for actor in endpoint.actor_host.running_actors.values():
                if actor.interface.cls.__name__ == class_name and getattr(actor.mailbox, "instance", None):
                    actor.kill(actors.Killed())


async def be_a_stranger(port: int, greeting: bytes | None, process: Process) -> None:
    """Greet each connection and hang up. With no greeting, accept none, as a frozen process does."""
    listener, _ = await process.network.listen(process.name, port)
    while greeting is not None:
        async with await listener.accept() as stream:
            with suppress(trio.BrokenResourceError):
                await stream.send_all(greeting)
            await trio.sleep(0.025)
    await trio.sleep_forever()
