"""Which scaling messages to send to which client. No I/O and no clock."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import field, replace

from actors.basics import dataclass
from actors.wire import Address, BoundedDict
from runtime.head.autoscaler._wording import show_nodes
from runtime.head.scheduling._scheduler import Waiting
from runtime.model._gangs import GangShape, Shape
from runtime.model._status import Demand, Verdict

PATIENCE_SECONDS = 3.0
"""A wait that is shorter than this is not worth a warning."""
TIP = "Tip: `runtime status` shows the nodes and the waiting work; scaling_events = false silences these."


@dataclass(frozen=True)
class Situation:
    work: Waiting
    verdict: Verdict
    detail: str
    is_stuck: bool
    """Whether the work will keep waiting until a person does something."""

    def as_demand(self) -> Demand:
        shape = self.work.shape
        total = shape.total if isinstance(shape, GangShape) else shape
        demand = Demand(dict(total.resources), self.work.count, self.verdict, dict(total.labels), self.detail)
        demand = replace(demand, waiting=self.work.labels, is_stuck=self.is_stuck)
        if isinstance(shape, GangShape):
            return replace(
                demand, slots=[dict(each.resources) for each in shape.slots], placement=shape.placement
            )
        return demand


@dataclass
class _Listener:
    warned: BoundedDict[tuple[Shape, Verdict], bool] = field(default_factory=lambda: BoundedDict(256))
    has_had_tip: bool = False


class Announcer:
    def __init__(self) -> None:
        self._listeners: BoundedDict[Address, _Listener] = BoundedDict(4096)
        self._stuck_since: dict[tuple[Address, Shape, Verdict], float] = {}
        self._awaiting_nodes: set[Address] = set()

    def update(
        self,
        situations: Sequence[Situation],
        launched: Mapping[str, int],
        joined: Mapping[str, int],
        booting: Counter[str],
        now: float,
    ) -> dict[Address, list[str]]:
        """Return each client's new lines. `launched` and `joined` count nodes since the last update."""
        news: defaultdict[Address, list[str]] = defaultdict(list)
        if joined:
            rest = f"; {booting.total()} more on the way" if booting else ""
            for console in self._awaiting_nodes:
                news[console].append(f"Added {show_nodes(joined)}{rest}.")
        if not booting:
            self._awaiting_nodes.clear()

        stuck_since: dict[tuple[Address, Shape, Verdict], float] = {}
        launching_for: defaultdict[Address, list[str]] = defaultdict(list)
        for each in situations:
            shape = each.work.shape
            for console in each.work.consoles:
                if each.verdict == "launching":
                    launching_for[console].append(str(shape))
                elif each.is_stuck:
                    key = console, shape, each.verdict
                    stuck_since[key] = self._stuck_since.get(key, now)
                    if now - stuck_since[key] >= PATIENCE_SECONDS and self._is_first_warning(console, each):
                        news[console].append(f"Warning: work that needs {shape} waits: {each.detail}")
        self._stuck_since = stuck_since
        for console, shapes in launching_for.items():
            self._awaiting_nodes.add(console)
            if launched:
                work = "; ".join(shapes)
                news[console].append(f"Launching {show_nodes(launched)} for work that needs {work}.")

        for console, lines in news.items():
            if not (listener := self._listener(console)).has_had_tip:
                listener.has_had_tip = True
                lines.append(TIP)
        return news

    def _is_first_warning(self, console: Address, situation: Situation) -> bool:
        warned, key = self._listener(console).warned, (situation.work.shape, situation.verdict)
        if warned.get(key):
            return False
        warned.put(key, True)
        return True

    def _listener(self, console: Address) -> _Listener:
        if (listener := self._listeners.get(console)) is None:
            self._listeners.put(console, listener := _Listener())
        return listener
