"""Running many seeds. Each gets a fork of one warmed-up process, so none can affect another."""

import gc
import hashlib
import os
import pickle
import shutil
import signal
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import trio

from tests.simulation.checker import Breach, check
from tests.simulation.history import MEMORY, Began, Event, Fault, Started, Stored, read
from tests.simulation.scenario import every_role, simulate, site_for, storm_and_calm
from tests.simulation.standby_site import StandbySite

_CPU_SECONDS_PER_SEED = 60
_INTERRUPTS = signal.SIGINT, signal.SIGTERM


@dataclass
class Result:
    seed: int
    breaches: list[Breach]
    history: list[Event] = field(default_factory=list)
    seconds: float = 0.0
    """On the mock clock."""

    @property
    def faults(self) -> Counter:
        return Counter(event.kind for event in self.history if isinstance(event, Fault))

    @property
    def operations(self) -> int:
        return sum(isinstance(event, Began) for event in self.history)

    @property
    def turns(self) -> int:
        """How many keyed turns committed, with those of timers and posts."""
        return sum(len(event.log) for event in self.history if isinstance(event, Stored))

    @property
    def digest(self) -> str:
        events = [replace(each, pid=0) if isinstance(each, Started) else each for each in self.history]
        return hashlib.sha256(repr((events, self.seconds)).encode()).hexdigest()[:12]


def warm_up(folder: Path) -> None:
    """Do the imports and build the codecs that each fork would otherwise pay for."""
    (folder / "warm").mkdir()
    simulate(0, every_role, folder / "warm", StandbySite)
    gc.collect()
    gc.freeze()


def run_seeds(
    seeds: Iterable[int], roles: Sequence[str], fault: str | None, processes: int, folder: Path
) -> Iterator[Result]:
    """Results in the order in which they come."""
    running: dict[int, int] = {}

    def reap() -> Result:
        pid, status = os.wait()
        seed = running.pop(pid)
        file = folder / str(seed) / "result"
        died = Breach("the run ends", f"its process ended with {os.waitstatus_to_exitcode(status)}")
        result = pickle.loads(file.read_bytes()) if status == 0 else Result(seed, [died])
        shutil.rmtree(file.parent)
        return result

    try:
        for seed in seeds:
            (folder / str(seed)).mkdir()
            # Python drops an interrupt that comes during a fork's hooks. The child keeps these blocked, so
            # that an interrupted seed does not count as a failed one.
            signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
            running[os.fork() or _run_and_exit(seed, roles, fault, folder / str(seed))] = seed
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
            if len(running) == processes:
                yield reap()
        while running:
            yield reap()
    finally:
        for pid in running:
            with suppress(ProcessLookupError):  # An interrupt can come just after `os.wait`.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)


def _run_and_exit(seed: int, roles: Sequence[str], fault: str | None, folder: Path):
    async def run_and_report(cluster):
        await storm_and_calm(cluster, roles, fault and {fault: 1})
        history = read(MEMORY)
        result = Result(seed, check(history), history, trio.current_time())
        (folder / "result").write_bytes(pickle.dumps(result))
        # Unwinding the cluster would add a sixth to the cost.
        os._exit(0)

    try:
        # A loop that never lets the mock clock advance is ended by this.
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_SEED)
        simulate(seed, run_and_report, folder, site_for(seed, fault))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)
