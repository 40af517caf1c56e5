"""What a worker copies from the process that created it, so that code behaves there as it does at home.

These records are stored in a `Program`, so a new field needs a default, and no field can be renamed.
"""

from dataclasses import field

from actors.basics import dataclass
from actors.wire import LibrarySettings


@dataclass(frozen=True)
class LogHandler:
    logger: str
    target: str
    """The absolute path of a file, or else "stdout" or "stderr"."""
    level: int
    format: str | None = None
    date_format: str | None = None
    style: str = "%"


@dataclass(frozen=True)
class WarningFilter:
    action: str
    message: str
    category: str
    module: str
    line: int


@dataclass(frozen=True)
class Preferences:
    """The settings of the standard library, and of a few others, that a program may change at any time."""

    log_levels: dict[str, int] = field(default_factory=dict)
    """The root logger's name is empty. It is left out if the program has not set up logging."""
    log_handlers: tuple[LogHandler, ...] = ()
    unpropagated_loggers: tuple[str, ...] = ()
    logging_disabled: int = 0
    warning_filters: tuple[WarningFilter, ...] = ()
    recursion_limit: int = 0
    start_method: str | None = None
    """The start method of multiprocessing, if it is not the default."""
    decimal_precision: int = 28
    decimal_rounding: str = "ROUND_HALF_EVEN"
    libraries: LibrarySettings = field(default_factory=dict)


@dataclass(frozen=True)
class Creator:
    arguments: tuple[bytes, ...] = field(default=(), repr=False)
    """Its `sys.argv`, which may hold secrets."""
    reads_arguments: bool = False
    """Whether a replica's code reads the arguments, so that new ones make a new version."""
    originals: dict[str, str] = field(default_factory=dict)
    """The creator's own path for each top-level file and folder of the bundle."""
    preferences: Preferences = field(default_factory=Preferences)
