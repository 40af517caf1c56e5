"""What to launch and terminate, and why work waits. No I/O, no clock and no memory."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from runtime.head.scheduling._capacity import units_of
from runtime.model._cluster_file import Policy
from runtime.model._needs import ResourceShape
from runtime.model._providers import NodeType, labels_of
from runtime.model._status import Verdict

_ONE_GPU = units_of([("GPU", 1)])["GPU"]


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


@dataclass(frozen=True)
class Plan:
    launch: Counter[str]
    terminate: list[str]
    """The ids of the nodes to terminate."""
    verdicts: dict[ResourceShape, Verdict]
    unmet_requests: dict[ResourceShape, Verdict]
    kept: dict[str, str]
    """For each empty node of the provider's that must stay, the reason why."""


def make_plan(policy: Policy, state: State, now: float) -> Plan:
    launches = _Launches(policy, state)
    # Work is counted on the nodes that would stay anyway, so that the others can go.
    nodes = sorted(state.nodes, key=lambda node: (node.node_type is not None, node.empty_since is not None))
    for_requests = _Packing(launches, [_Bin.whole(node) for node in nodes if state.requests])
    unmet = for_requests.pack(state.requests)
    for_demands = _Packing(launches, [_Bin.free(node) for node in nodes if state.demands])
    unplaced = for_demands.pack(state.demands)

    kept = dict.fromkeys(for_requests.counted_on, "requested capacity")
    kept |= dict.fromkeys(for_demands.counted_on, "waiting work")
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
    verdicts = {shape: unplaced.get(shape, "busy") for shape in state.demands}
    return Plan(launches.added, terminate, verdicts, unmet, kept)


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
        self.state = state
        self.added: Counter[str] = Counter()
        useful = Counter(node.node_type for node in state.nodes if node.node_type) + Counter(state.booting)
        self._counts = useful + Counter(state.leaving)
        for name, each in policy.node_types.items():
            if name not in state.backing_off:
                self.add(each, each.min - useful[name])

    def headroom(self, node_type: NodeType) -> int:
        room = node_type.max - self._counts[node_type.name]
        if self.policy.max_nodes is not None:
            room = min(room, self.policy.max_nodes - self._counts.total())
        return max(0, room)

    def add(self, node_type: NodeType, wanted: int) -> int:
        count = max(0, min(wanted, self.headroom(node_type)))
        if count:
            self.added[node_type.name] += count
            self._counts[node_type.name] += count
        return count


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

    def pack(self, wanted: Mapping[ResourceShape, int]) -> dict[ResourceShape, Verdict]:
        """Return a verdict for each shape whose work does not all fit on the existing nodes."""
        hardest_first = sorted(wanted, key=_difficulty, reverse=True)
        verdicts = {shape: self._pack(shape, wanted[shape]) for shape in hardest_first}
        return {shape: verdict for shape, verdict in verdicts.items() if verdict is not None}

    def _pack(self, shape: ResourceShape, left: int) -> Verdict | None:
        units, labels = units_of(shape.resources), dict(shape.labels).items()
        launching = False
        for each in self._bins:
            if not left:
                break
            if (not labels or labels <= each.labels.items()) and (taken := each.take(units, left)):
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


def _difficulty(shape: ResourceShape) -> tuple[object, ...]:
    """Rank a shape, so that the work with the fewest options is packed first and the rest fills the gaps."""
    amounts = dict(shape.resources)
    return amounts.get("GPU", 0), len(shape.labels), len(amounts), shape.resources, shape.labels


def _fit(node_type: NodeType, units: dict[str, int], count: int) -> tuple[float, int]:
    """Return how full a new node's fullest resource would be, and how many pieces the node would hold."""
    empty = _Bin.new(node_type)
    totals = dict(empty.room)
    holds = empty.take(units, count)
    # Work that needs only labels takes the smallest node.
    shares = [holds * each / totals[name] for name, each in units.items()]
    return max(shares, default=-totals.get("CPU", 0)), holds
