"""Sending by name the shared values that a task's pickled code refers to, such as a lambda's variables."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pickle import PickleBuffer
from typing import Any

import msgpack

from actors._base.errors import EncodingError
from actors._values.codec import Slot
from actors._values.packing import SHARED_NAME, TAG_MARKERS, Tag, pack_tree, unpack_tree
from actors._values.references import RefContext
from actors._values.segments import mapped_addresses
from actors._values.shared import BorrowedBuffers, name_texts, shared_ids, write_view

_SLOT = Slot(Any, "a task's function")


class PickledNames:
    """Has the two hooks through which `pickle` lets objects travel outside a pickle."""

    def __init__(self, context: RefContext) -> None:
        self._context = context
        # `pickle` does not remember these objects, so without this, one that appears twice would become two.
        self._keys: dict[int, tuple[object, tuple[int, bytes]]] = {}
        self._values: dict[tuple[int, bytes], Any] = {}
        self.names: list[bytes] = []
        """The payloads that a receiver must pass to `fetch_named` before it loads the pickles."""

    @staticmethod
    def current() -> "PickledNames | None":
        return _current.get()

    @property
    def may_find_any(self) -> bool:
        """If not, a pickler should go without `persistent_id`, which it would call for every object."""
        return bool(mapped_addresses)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def persistent_id(self, value: Any) -> tuple[int, bytes] | None:
        if type(value) is not PickleBuffer and id(value) not in shared_ids:
            return None
        if id(value) not in self._keys:
            if (name := self._name_of(value)) is None:
                return None
            self._keys[id(value)] = value, (len(self.names), name)
            self.names.append(name)
        return self._keys[id(value)][1]

    def persistent_load(self, key: tuple[int, bytes]) -> Any:
        if key not in self._values:
            tree = unpack_tree(key[1])
            is_buffer = type(tree) is memoryview
            self._values[key] = (
                tree if is_buffer else _SLOT.convert(_SLOT.read, tree, "", self._context, None)
            )
        return self._values[key]

    def _name_of(self, value: Any) -> bytes | None:
        if type(value) in (str, bytes):
            tree = name_texts(value, self._context)
        else:
            write, value = (write_view, value.raw()) if type(value) is PickleBuffer else (_SLOT.write, value)
            try:
                tree = _SLOT.convert(write, value, "", self._context, BorrowedBuffers())
            except EncodingError:
                return None  # It has been changed, and now only `pickle` can send it.
        name = tree[1] if type(tree) is list and tree[:1] == [TAG_MARKERS[Tag.SHARED]] else tree
        return pack_tree(tree) if type(name) is msgpack.ExtType and name.code == SHARED_NAME else None


_current: ContextVar[PickledNames | None] = ContextVar("pickled_names", default=None)
