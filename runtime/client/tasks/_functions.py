"""What a task needs in order to name its function: the code, and a snapshot of what cannot be imported."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType
from typing import Any

from actors import wire
from actors.basics import dataclass
from runtime.client.code._capture import gather
from runtime.client.code._globals import is_importable
from runtime.client.code._registrations import current_registrations
from runtime.client.code._snapshots import (
    Uses,
    name_of,
    take_snapshot,
    uses_of,
    what_is_called,
    with_classes,
)
from runtime.client.code._unshipped import CodeTable, code_table_of
from runtime.model._bundle import Bundle, CodePath
from runtime.model._registered import Registered
from runtime.model._snapshot import Snapshot


@dataclass(frozen=True)
class Code:
    path: CodePath
    bundle: Bundle | None
    snapshot: Snapshot | None
    registered: Registered | None


class Function:
    """A function, with what it uses as that was when this object was made."""

    def __init__(
        self, function: Callable[..., Any], by_value: bool, many: bool, endpoint: wire.Endpoint
    ) -> None:
        self.codec = wire.function_codec(what_is_called(function))
        with (shared := wire.PickledNames(endpoint)).in_use():
            self._snapshot, self._modules = take_snapshot(function, by_value=by_value)
        if self._snapshot is not None and shared.names:
            self._snapshot = replace(self._snapshot, shared=tuple(shared.names))
        self._named = None if by_value else function
        self._module, self._name = wire.module_name_of(function), name_of(function)
        self._code: dict[frozenset[type], Code] = {}
        if by_value and self._snapshot is not None:
            if isinstance(function, FunctionType) and "<" not in self._name:
                # A notebook's function keeps its globals from task to task, as a module's function does.
                self._snapshot = replace(self._snapshot, key=self._snapshot.digest)
            elif many:
                self._snapshot = replace(self._snapshot, key=secrets.token_hex(8))

    @property
    def pickles(self) -> list[bytes]:
        """The parts of the function that travel with each call."""
        snapshot = self._snapshot or Snapshot()
        return [snapshot.function or b"", *snapshot.globals.values()]

    def code_for(self, classes: frozenset[type]) -> Code:
        """Return what a worker needs for a call whose arguments have these classes."""
        registered = current_registrations()
        if (code := self._code.get(classes)) is None or code.registered is not registered:
            snapshot, more = with_classes(self._snapshot, classes)
            more |= set(registered.modules if registered else ())
            path, bundle = gather(self._module, self._name, classes, self._modules | more, self._named)
            code = self._code[classes] = Code(path, bundle, snapshot, registered)
        return code


class _UnshippedFunction(Function):
    def __init__(self, function: Callable[..., Any], table: CodeTable) -> None:
        self.codec = wire.function_codec(what_is_called(function))
        self._snapshot = None
        self._path = table.path_of(function)

    def code_for(self, classes: frozenset[type]) -> Code:
        return Code(self._path, None, None, None)


class Functions:
    """Remembers the functions that are the same at every `run`."""

    def __init__(self, endpoint: wire.Endpoint) -> None:
        self._endpoint = endpoint
        # The keys are ids, since a callable object may not be hashable. Each value keeps its id in use.
        self._unchanging: wire.BoundedDict[int, tuple[Function, Uses]] = wire.BoundedDict(1024)

    def of(self, function: Callable[..., Any], many: bool) -> Function:
        if (kept := self._unchanging.get(id(function))) and kept[1].are_as_imported():
            return kept[0]
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"expected a function, or a functools.partial of one, not {function!r}")
        if (table := code_table_of(self._endpoint)) is not None:
            return _UnshippedFunction(function, table)
        by_value = not is_importable(function)
        known = Function(function, by_value, many, self._endpoint)
        if not by_value and (uses := uses_of([function])).are_as_imported():
            self._unchanging.put(id(function), (known, uses))
        return known
