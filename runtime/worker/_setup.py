"""Setting up a worker's process for its actor: variables, import paths, logging, tracing and signals."""

import faulthandler
import logging
import os
import signal
import site
import sys
import sysconfig
import time
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType

from actors.wire import (
    SCRIPT_MODULE_NAME,
    ActorHost,
    advisers,
    metered_name,
    take_snapshot,
)
from runtime.base._platform import STACK_DUMP_SIGNAL
from runtime.base._settings import Settings
from runtime.base.logs._format import set_up_worker_logging
from runtime.client.code._following import follower
from runtime.client.code._originals import originals
from runtime.client.code._snapshots import variables as changed_variables
from runtime.model._env_layout import Folders, later_variables, packages_of, put_node_behind, python_of
from runtime.model._needs import Grant
from runtime.model._specs import ActorSpec
from runtime.services._worker import SNAPSHOT_OFFSET, snapshot_codec
from runtime.worker._advice import advise

logger = logging.getLogger("runtime")

_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def share_variables(
    grant: Grant | None, devices: Sequence[str], inherited: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables that tell libraries how many threads, and which GPUs, the worker was granted."""
    cpus, gpus = (grant.cpus, grant.gpus) if grant else (0.0, ())
    # BLAS libraries fall back on OMP_NUM_THREADS, so copy the user's value rather than override it.
    chosen = inherited.get("OMP_NUM_THREADS", "")
    threads = chosen if chosen.isdigit() else str(max(1, int(cpus)))
    variables = {name: threads for name in _THREAD_COUNTS if name not in inherited}
    if devices:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices[position] for position in sorted(gpus))
    return variables


def enter_environment(variables: Mapping[str, str], folders: Folders) -> None:
    """Enter a worker's environment: set its variables and paths, for its subprocesses too."""
    if folders.venv is not None and Path(sys.prefix).resolve() != Path(folders.venv).resolve():
        _enter_venv(Path(folders.venv))
    os.environ.update(later_variables(variables, os.environ))
    if "TZ" in variables:
        time.tzset()
    if folders.venv is not None:
        os.environ["VIRTUAL_ENV"] = folders.venv
        _prepend("PATH", [Path(folders.venv, "bin")])
    if folders.importable:
        _prepend("PYTHONPATH", folders.importable)
    if folders.working_dir is not None:
        os.chdir(folders.working_dir)
        os.environ["PWD"] = folders.working_dir


def _enter_venv(venv: Path) -> None:
    """Change this process to look as if the virtual environment's Python had started it."""
    put_node_behind(os.environ)
    library = sysconfig.get_path("stdlib")
    standard = [each for each in sys.path if each == library or each.endswith("/lib-dynload")]
    sys.path[:] = [*standard, str(packages_of(venv)), *(each for each in sys.path if each not in standard)]
    sys.executable = str(python_of(venv))
    sys.prefix = sys.exec_prefix = str(venv)
    site.PREFIXES[:] = [sys.prefix]
    sysconfig.get_config_vars().update(dict.fromkeys(("base", "platbase"), sys.prefix))


def _prepend(name: str, folders: list[Path]) -> None:
    os.environ[name] = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(name)]))


def imitate_creator(spec: ActorSpec, code: str | None, fixed_variables: set[str]) -> None:
    """Before the user's code is imported, make this process look like the one that asked for the worker."""
    creator = spec.program.creator
    if creator.arguments:
        sys.argv[:] = map(os.fsdecode, creator.arguments)
    # This is the fork server's module, which multiprocessing would otherwise run in its children.
    sys.modules[SCRIPT_MODULE_NAME] = sys.modules["__main__"] = ModuleType("__main__")
    if code is not None:
        # Work that has no owner outlives its creator, whose project may then be edited or deleted.
        originals.install(Path(code), creator.originals, packages=spec.owner is not None)
    changed_variables.start_worker(fixed_variables)
    advisers.append(partial(advise, code=code, folder=spec.program.folder))
    follower.is_active = True


def set_up_telemetry(spec: ActorSpec, node: str | None, settings: Settings) -> None:
    """Call this after importing the user's modules, which may set up logging and tracing themselves."""
    set_up_worker_logging(spec.label, node, as_json=settings.json_logs, level=settings.worker_log_level)
    follower.start(spec.program.creator.preferences)
    if settings.tracing:
        try:
            from runtime.client.observe._spans import export_spans, record_spans

            export_spans(metered_name(spec.label, spec.id), node)
            record_spans()
        except Exception as error:
            advice = "; install trio-actors[tracing] on this node" if isinstance(error, ImportError) else ""
            logger.warning("this worker records no spans: %s%s", error, advice)


def handle_dump_signal(memory: memoryview, actor_host: ActorHost) -> None:
    """On the node agent's signal, write a snapshot to `memory`. This works while the loop is blocked."""
    area = memory[SNAPSHOT_OFFSET:]

    def write_snapshot(number: int, frame: FrameType | None) -> None:
        # An exception would come out of whatever code the signal interrupted.
        with suppress(Exception):
            data = zlib.compress(snapshot_codec().encode(take_snapshot(actor_host, interrupted=frame)))
            area[1 : 1 + len(data)] = data
            area[0] = (area[0] + 1) % 256

    # Block the signal while its handler is replaced, because it would otherwise end the process.
    signal.pthread_sigmask(signal.SIG_BLOCK, [STACK_DUMP_SIGNAL])
    faulthandler.unregister(STACK_DUMP_SIGNAL)
    signal.signal(STACK_DUMP_SIGNAL, write_snapshot)
    faulthandler.register(STACK_DUMP_SIGNAL, file=2, all_threads=True, chain=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACK_DUMP_SIGNAL])
