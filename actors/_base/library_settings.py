"""The settings that libraries keep for a process or a thread, such as `torch.set_grad_enabled`.

They change what a function computes, so they follow it to another thread or process. A library is read only
if the program has already imported it.
"""

import importlib
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from actors._base.quick_dataclass import dataclass

T = TypeVar("T")

Values: TypeAlias = dict[str, Any]
LibrarySettings: TypeAlias = dict[str, dict[str, bool | int | float | str | None]]
"""For each group of settings whose library is imported, the values that are not the defaults."""

_PLAIN = (bool, int, float, str, type(None))


@dataclass(frozen=True)
class _Group:
    """Settings that are read and written together. Each function takes the library's module."""

    module: str
    read: Callable[[Any], Values]
    defaults: Callable[[Any], Values]
    write: Callable[[Any, Values], object]

    def changed(self, module: Any) -> Values:
        values, defaults = self.read(module), self.defaults(module)
        if values is defaults or values == defaults:
            return {}
        return {key: each for key, each in values.items() if type(each) in _PLAIN and each != defaults[key]}


def _read_torch(torch: Any) -> Values:
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "warn_only": torch.is_deterministic_algorithms_warn_only_enabled(),
    }


def _write_torch(torch: Any, values: Values) -> None:
    before, after = _read_torch(torch), _read_torch(torch) | values
    torch.set_default_dtype(getattr(torch, after["dtype"]))
    # This call imports much of torch's compiler, so it is made only when it changes something.
    if any(before[key] != after[key] for key in ("deterministic", "warn_only")):
        torch.use_deterministic_algorithms(after["deterministic"], warn_only=after["warn_only"])


class _PandasOptions:
    """pandas has some 80 options in a tree, which is flattened again only when it has changed."""

    def __init__(self) -> None:
        self._tree: object = None
        self._changed: Values = {}
        self._defaults: Values = {}

    def read(self, pandas: Any) -> Values:
        config = pandas._config.config
        if config._global_config != self._tree:
            self._tree = _copy_tree(config._global_config)
            self._defaults = {key: each.defval for key, each in config._registered_options.items()}
            values = dict(_leaves(config._global_config, ""))
            self._changed = {
                key: values[key] for key in self._defaults if values[key] is not self._defaults[key]
            }
        return self._changed

    def defaults(self, pandas: Any) -> Values:
        return self._defaults

    def write(self, pandas: Any, values: Values) -> None:
        for key in values.keys() & self._defaults.keys():
            pandas.set_option(key, values[key])


def _copy_tree(tree: Values) -> Values:
    return {key: _copy_tree(each) if type(each) is dict else each for key, each in tree.items()}


def _leaves(tree: Values, prefix: str) -> Iterable[tuple[str, Any]]:
    for key, each in tree.items():
        yield prefix + key, each
        if type(each) is dict:
            yield from _leaves(each, f"{prefix}{key}.")


_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_NUMPY_PRINTING = {"precision": 8, "threshold": 1000, "edgeitems": 3, "linewidth": 75, "suppress": False}
_pandas = _PandasOptions()

_OF_A_THREAD = {
    "torch gradients": _Group(
        "torch",
        lambda torch: {"enabled": torch.is_grad_enabled()},
        lambda _: {"enabled": True},
        lambda torch, values: torch.set_grad_enabled(values["enabled"]),
    ),
    "scikit-learn": _Group(
        "sklearn",
        lambda sklearn: sklearn.get_config(),
        lambda sklearn: sklearn._config._global_config,
        lambda sklearn, values: sklearn.set_config(**values),
    ),
}
_GROUPS = _OF_A_THREAD | {
    "torch": _Group(
        "torch",
        _read_torch,
        lambda _: {"dtype": "float32", "deterministic": False, "warn_only": False},
        _write_torch,
    ),
    "pandas": _Group("pandas", _pandas.read, _pandas.defaults, _pandas.write),
    "numpy errors": _Group(
        "numpy",
        lambda numpy: numpy.geterr(),
        lambda _: _NUMPY_ERRORS,
        lambda numpy, values: numpy.seterr(**values),
    ),
    "numpy printing": _Group(
        "numpy",
        lambda numpy: {key: each for key, each in numpy.get_printoptions().items() if key in _NUMPY_PRINTING},
        lambda _: _NUMPY_PRINTING,
        lambda numpy, values: numpy.set_printoptions(**values),
    ),
}


def _read(groups: dict[str, _Group]) -> LibrarySettings:
    settings = {}
    for name, group in groups.items():
        if (module := sys.modules.get(group.module)) is not None:
            # An attribute is missing while another thread imports the library.
            with suppress(AttributeError):
                settings[name] = group.changed(module)
    return settings


def read_library_settings() -> LibrarySettings:
    """Return the settings as this thread has them."""
    return _read(_GROUPS)


def read_thread_settings() -> LibrarySettings:
    """Return only those settings that neither another thread nor a copy of the context would have."""
    return _read(_OF_A_THREAD)


def apply_library_settings(settings: LibrarySettings) -> None:
    """Give this thread these settings. A library is imported only if they differ from its defaults."""
    for name, wanted in settings.items():
        group = _GROUPS.get(name)
        if group is None or not (wanted or group.module in sys.modules):
            continue
        # The work's environment may lack the library, or another thread may be importing it.
        with suppress(ImportError, AttributeError):
            module = importlib.import_module(group.module)
            changed, defaults = group.changed(module), group.defaults(module)
            if changed != wanted:
                known = {key: each for key, each in wanted.items() if key in defaults}
                group.write(module, {key: defaults[key] for key in changed} | known)


class _Carried(threading.local):
    settings: LibrarySettings = {}  # noqa: RUF012


_carried = _Carried()


def with_thread_settings(function: Callable[[], T]) -> Callable[[], T]:
    """Wrap a function that another thread will call, so that it has this thread's settings there."""
    settings = read_thread_settings()
    return partial(_call_with, settings, function) if settings else function


def _call_with(settings: LibrarySettings, function: Callable[[], T]) -> T:
    # Only a change is passed on, so that what earlier calls have set on this thread stays.
    news = {name: each for name, each in settings.items() if each != _carried.settings.get(name, {})}
    apply_library_settings(news)
    _carried.settings = settings
    return function()
