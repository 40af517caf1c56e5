"""What to launch and terminate, and why work waits. No I/O, no clock and no memory."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace

from actors.basics import dataclass
from runtime.head.autoscaler._gangs import Fit, fit_gang, room_of
from runtime.head.scheduling._arrangement import difficulty
from runtime.head.scheduling._capacity import Room, units_of
from runtime.model._cluster_file import Policy
from runtime.model._gangs import GangShape, Shape
from runtime.model._needs import ResourceShape
from runtime.model._providers import NodeType, labels_of
from runtime.model._status import Verdict

_ONE_GPU = units_of([("GPU", 1)])["GPU"]
_BROKEN_NODES = 3


@dataclass(frozen=True)
class Node:
    """A node that accepts work."""

    id: str
    resources: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    used: Mapping[str, float] = field(default_factory=dict)
    node_type: str | None = None
    """The node's type, or None if the provider did not launch the node."""
    empty_since: float | None = None


@dataclass(frozen=True)
class State:
    nodes: Sequence[Node] = ()
    booting: Mapping[str, int] = field(default_factory=dict)
    """How many nodes of each type are booting."""
    leaving: Mapping[str, int] = field(default_factory=dict)
    """How many nodes of each type are leaving. They count against the maximums until they are gone."""
    demands: Mapping[ResourceShape, int] = field(default_factory=dict)
    requests: Mapping[ResourceShape, int] = field(default_factory=dict)
    """Capacity requested in advance. It must fit the nodes' totals, whatever is running on them."""
    backing_off: Collection[str] = ()
    gangs: Mapping[GangShape, int] = field(default_factory=dict)
    """The gangs that are waiting. The two fields below describe each node, and are empty if none is."""
    rooms: Mapping[str, Room] = field(default_factory=dict)
    rooms_after_tasks: Mapping[str, Room] = field(default_factory=dict)
    set_aside: Sequence[Node] = ()
    """The nodes that cannot start workers. They are not in `nodes`, and the provider's are in `leaving`."""

    @property
    def all_nodes(self) -> list[Node]:
        return [*self.nodes, *self.set_aside]


@dataclass(frozen=True)
class Plan:
    launch: Counter[str]
    terminate: list[str]
    """The ids of the nodes to terminate."""
    verdicts: dict[Shape, Verdict]
    unmet_requests: dict[ResourceShape, Verdict]
    kept: dict[str, str]
    """For each empty node of the provider's that must stay, the reason why."""
    last_resorts: frozenset[Shape] = frozenset()
    """The shapes that only nodes which are set aside can hold. Such work tries them, and does not wait."""


def make_plan(policy: Policy, state: State, now: float) -> Plan:
    launches = _Launches(policy, state)
    # Work is counted on the nodes that would stay anyway, so that the others can go.
    nodes = sorted(state.nodes, key=lambda node: (node.node_type is not None, node.empty_since is not None))
    for_requests = _Packing(launches, [_Bin.whole(node) for node in nodes if state.requests])
    unmet = for_requests.pack(state.requests)
    for_gangs = _GangPacking(launches, nodes)
    verdicts: dict[Shape, Verdict] = {
        gang: for_gangs.pack(gang, count) for gang, count in state.gangs.items()
    }
    for_demands = _Packing(launches, [_Bin.free(node) for node in nodes if state.demands])
    for_demands.leave_out(for_gangs.taken, for_gangs.coming)
    unplaced = for_demands.pack(state.demands)

    kept = dict.fromkeys(for_requests.counted_on, "requested capacity")
    kept |= dict.fromkeys([*for_gangs.taken, *for_demands.counted_on], "waiting work")
    terminate = []
    staying = Counter(node.node_type for node in nodes)
    empty = [(node.empty_since, node.id, node.node_type) for node in nodes if node.empty_since is not None]
    for since, id, name in sorted(empty):
        if name is None or id in kept:
            continue
        least = policy.node_types[name].min if name in policy.node_types else 0
        if staying[name] <= least:
            kept[id] = f"min = {least}"
        else:
            staying[name] -= 1
            if now - since >= policy.idle_timeout:
                terminate.append(id)
    verdicts |= {shape: unplaced.get(shape, "busy") for shape in state.demands}
    kept = {id: reason for id, reason in kept.items() if id not in for_gangs.coming}
    terminate += [
        node.id
        for node in state.set_aside
        if node.node_type and node.empty_since is not None and now - node.empty_since >= policy.idle_timeout
    ]
    last_resorts = frozenset(
        shape
        for shape, verdict in (verdicts.items() if state.set_aside else ())
        if verdict != "launching"
        and not _could_hold(state.nodes, shape)
        and _could_hold(state.all_nodes, shape)
    )
    verdicts |= {shape: "busy" for shape in last_resorts if verdicts[shape] == "infeasible"}
    return Plan(launches.added, terminate, verdicts, unmet, kept, last_resorts)


def _could_hold(nodes: Sequence[Node], shape: Shape) -> bool:
    if isinstance(shape, GangShape):
        return bool(
            fit_gang(shape, {node.id: Room.of(node.resources, node.labels) for node in nodes}, [], None)
        )
    return any(shape.fits(node.resources, node.labels) for node in nodes)


def types_for(policy: Policy, shape: ResourceShape) -> list[NodeType]:
    """Return the node types to launch for `shape`. Types with GPUs count only if no other fits."""
    fitting = [each for each in policy.node_types.values() if shape.fits(each.resources, labels_of(each))]
    return [each for each in fitting if "GPU" not in each.resources] or fitting


@dataclass(slots=True)
class _Bin:
    node: str | None
    """The node's id, or None for a node that has not joined yet."""
    room: dict[str, int]
    labels: Mapping[str, str]

    @classmethod
    def new(cls, node_type: NodeType) -> "_Bin":
        return cls(None, units_of(node_type.resources.items()), labels_of(node_type))

    @classmethod
    def whole(cls, node: Node) -> "_Bin":
        return cls(node.id, units_of(node.resources.items()), node.labels)

    @classmethod
    def free(cls, node: Node) -> "_Bin":
        room = units_of((name, total - node.used.get(name, 0)) for name, total in node.resources.items())
        if node.used.get("GPU"):
            # The rest may be fractions of several GPUs. If it were usable, the work would be placed.
            room["GPU"] = 0
        return cls(node.id, room, node.labels)

    def take(self, units: dict[str, int], most: int) -> int:
        """Take room for up to `most` pieces of work, and return how many fitted."""
        room = self.room
        for name, each in units.items():
            if room.get(name, 0) < each:
                return 0
        for name, each in units.items():
            if name == "GPU" and each < _ONE_GPU:
                devices, rest = divmod(room[name], _ONE_GPU)
                most = min(most, devices * (_ONE_GPU // each) + rest // each)
            else:
                most = min(most, room[name] // each)
        for name, each in units.items():
            room[name] -= most * each
        return most


class _Launches:
    """The launches that have been decided so far, starting with those that the minimums need."""

    def __init__(self, policy: Policy, state: State) -> None:
        self.policy = policy
        self.added: Counter[str] = Counter()
        useful = Counter(node.node_type for node in state.nodes if node.node_type) + Counter(state.booting)
        # If a type's nodes keep turning out unable to start workers, more of them would be no better.
        useless = Counter(node.node_type for node in state.set_aside if node.node_type)
        broken = {name for name, count in useless.items() if count >= max(_BROKEN_NODES, useful[name])}
        self.state = state = replace(state, backing_off={*state.backing_off, *broken})
        self._counts = useful + Counter(state.leaving)
        for name, each in policy.node_types.items():
            if name not in state.backing_off:
                self.add(each, each.min - useful[name])

    def headroom(self, node_type: NodeType) -> int:
        room = node_type.max - self._counts[node_type.name]
        if self.policy.max_nodes is not None:
            room = min(room, self.policy.max_nodes - self._counts.total())
        return max(0, room)

    def headroom_in_all(self) -> int | None:
        return None if self.policy.max_nodes is None else self.policy.max_nodes - self._counts.total()

    def add(self, node_type: NodeType, wanted: int) -> int:
        count = max(0, min(wanted, self.headroom(node_type)))
        if count:
            self.added[node_type.name] += count
            self._counts[node_type.name] += count
        return count


class _GangPacking:
    """Finds room for whole gangs. It launches nothing for a gang that the new nodes would not complete."""

    def __init__(self, launches: _Launches, nodes: Sequence[Node]) -> None:
        self.taken: dict[str, Counter[str]] = {}
        """The units that gangs will take on each node, including the nodes in `coming`."""
        self.coming: dict[str, NodeType] = {}
        """The nodes that are booting or will be launched, under made-up ids."""
        self._launches = launches
        state, types = launches.state, launches.policy.node_types
        self._rooms = {node.id: state.rooms[node.id] for node in nodes if node.id in state.rooms}
        for name in (Counter(state.booting) + launches.added).elements():
            if name in types and state.gangs:
                self._add_coming(types[name])

    def pack(self, gang: GangShape, count: int) -> Verdict:
        launches = self._launches
        types = self._types_for(gang)
        if types is None:
            return "infeasible"
        healthy = [each for each in types if each.name not in launches.state.backing_off]
        launching, left = False, count
        while left and (fit := self._fit(gang, healthy)):
            launching |= self._take(gang, fit)
            left -= 1
        if launching:
            return "launching"
        if not left or not types:
            return "busy"
        return "provider_failing" if self._fit(gang, types) else "capped"

    def _types_for(self, gang: GangShape) -> list[NodeType] | None:
        """Like `types_for`. Return None if the gang would not fit even on the largest allowed cluster."""
        policy, nodes = self._launches.policy, self._launches.state.nodes
        empty = {node.id: Room.of(node.resources, node.labels) for node in nodes}
        lasting = {node.id: empty[node.id] for node in nodes if node.node_type not in policy.node_types}
        usual = list({each.name: each for shape in gang.pieces for each in types_for(policy, shape)}.values())
        every = [
            each
            for each in policy.node_types.values()
            if any(shape.fits(each.resources, labels_of(each)) for shape in gang.pieces)
        ]
        for types in usual, every:
            if fit_gang(gang, lasting, [(each, each.max) for each in types], policy.max_nodes):
                return types
        # A launched node can offer more than its type declares.
        return usual if fit_gang(gang, empty, [], None) else None

    def _fit(self, gang: GangShape, types: list[NodeType]) -> Fit | None:
        launches = self._launches
        offers, most = [(each, launches.headroom(each)) for each in types], launches.headroom_in_all()
        # The scheduler clears tasks away for a gang, but only once all its other nodes are there.
        after_tasks = {
            id: room if id in self.taken else launches.state.rooms_after_tasks.get(id, room)
            for id, room in self._rooms.items()
        }
        if fit := fit_gang(gang, self._rooms, offers, most):
            return fit
        fit = fit_gang(gang, after_tasks, offers, most)
        if fit is None or not any(
            each.node in self.coming or each.node in fit.new_nodes for each in fit.grants
        ):
            return None
        self._rooms |= {each.node: after_tasks[each.node] for each in fit.grants if each.node in after_tasks}
        return fit

    def _take(self, gang: GangShape, fit: Fit) -> bool:
        """Count the gang's slots as used, and return whether any is on a node that has yet to join."""
        ids = {}
        for id, node_type in fit.new_nodes.items():
            self._launches.add(node_type, 1)
            ids[id] = self._add_coming(node_type)
        nodes = [ids.get(each.node, each.node) for each in fit.grants]
        for shape, id in zip(gang.slots, nodes, strict=True):
            units = units_of(shape.resources)
            self._rooms[id], _ = self._rooms[id].without(units)
            self.taken.setdefault(id, Counter()).update(units)
        return any(id in self.coming for id in nodes)

    def _add_coming(self, node_type: NodeType) -> str:
        id = f"coming {len(self.coming)}"
        self.coming[id], self._rooms[id] = node_type, room_of(node_type)
        return id


class _Packing:
    """Packs work by first fit: into existing nodes, then into booting nodes, and then into new ones."""

    def __init__(self, launches: _Launches, bins: list[_Bin]) -> None:
        self.counted_on: set[str] = set()
        self._launches = launches
        self._bins = bins
        types = launches.policy.node_types
        for name, count in (Counter(launches.state.booting) + launches.added).items():
            if name in types:
                bins += [_Bin.new(types[name]) for _ in range(count)]

    def leave_out(self, taken: Mapping[str, Counter[str]], coming: Mapping[str, NodeType]) -> None:
        """Remove the room that gangs will take. The arguments are those of `_GangPacking`."""
        if not taken:
            return
        new = {id: _Bin.new(node_type) for id, node_type in coming.items()}
        bins = {each.node: each for each in self._bins if each.node is not None} | new
        for id in bins.keys() & taken.keys():
            bins[id].room = {name: max(0, units - taken[id][name]) for name, units in bins[id].room.items()}
        self._bins = list(bins.values())

    def pack(self, wanted: Mapping[ResourceShape, int]) -> dict[ResourceShape, Verdict]:
        """Return a verdict for each shape whose work does not all fit on the existing nodes."""
        hardest_first = sorted(wanted, key=difficulty, reverse=True)
        verdicts = {shape: self._pack(shape, wanted[shape]) for shape in hardest_first}
        return {shape: verdict for shape, verdict in verdicts.items() if verdict is not None}

    def _pack(self, shape: ResourceShape, left: int) -> Verdict | None:
        units = units_of(shape.resources)
        launching = False
        for each in self._bins:
            if not left:
                break
            if shape.suits(each.labels) and (taken := each.take(units, left)):
                left -= taken
                if each.node is None:
                    launching = True
                else:
                    self.counted_on.add(each.node)

        launches = self._launches
        types = types_for(launches.policy, shape)
        healthy = [each for each in types if each.name not in launches.state.backing_off]
        while left and (choices := [each for each in healthy if launches.headroom(each)]):
            _, holds, best = max(((*_fit(each, units, left), each) for each in choices), key=lambda c: c[:2])
            # Launch only as many nodes as the work fills, because a smaller type may suit the rest.
            for _ in range(launches.add(best, left // holds)):
                self._bins.append(_Bin.new(best))
                left -= self._bins[-1].take(units, left)
            launching = True

        if launching:
            return "launching"
        if not left:
            return None
        if types:
            return "provider_failing" if any(map(launches.headroom, types)) else "capped"
        fits_a_node = any(shape.fits(node.resources, node.labels) for node in launches.state.nodes)
        return "busy" if fits_a_node else "infeasible"


def _fit(node_type: NodeType, units: dict[str, int], count: int) -> tuple[float, int]:
    """Return how full a new node's fullest resource would be, and how many pieces the node would hold."""
    empty = _Bin.new(node_type)
    totals = dict(empty.room)
    holds = empty.take(units, count)
    # Work that needs only labels takes the smallest node.
    shares = [holds * each / totals[name] for name, each in units.items()]
    return max(shares, default=-totals.get("CPU", 0)), holds
