"""Digests of encoded values, which are the same for equal values.

The bytes of equal values can differ: a set is written in the order of its hashes, which changes with each
process, a dict in the order of insertion, and a ref with the place where its actor was last seen. Values of
different types, such as 1 and 1.0, count as different. Nothing here imports or runs the code that it meets.
"""

import hashlib
import io
import pickle
from collections.abc import Iterable, Sequence
from inspect import Signature
from typing import Any

from msgpack import ExtType

from actors._calls.descriptions import DESCRIPTION_CODEC
from actors._values.packing import PLAIN_TYPES, Tag, pack_tree, unpack_tree

_FIRST_PAIR_AT = {Tag.DICT: 1, Tag.COUNTER: 1, Tag.DEFAULT_DICT: 2}
_INCIDENTAL_ARGUMENTS = {
    # cloudpickle gives a random id to each class that it copies, and a notebook names each cell afresh.
    "_make_skeleton_class": [4],
    "_make_skeleton_enum": [5],
    "_make_typevar": [5],
    "CodeType": [10],
}
_PICKLED_TARGET = ["actors._bridge.reconnecting", "PickledTarget"]
_MAKERS_OF_CLASSES = "_make_skeleton_class", "_make_skeleton_enum"


def digest_of_value(data: bytes) -> str:
    """Digest what a `ValueCodec` has encoded."""
    return _digest_tree(unpack_tree(data, ExtType), False).hex()


def digest_of_arguments(data: bytes, signature: Signature) -> str:
    """Digest a call's encoded arguments, whether each was given by position or by keyword."""
    args, kwargs = unpack_tree(data, ExtType), {}
    if _tag_of(args) == Tag.KEYWORDS:
        args, kwargs = args[2:], args[1]
    bound = signature.bind(*args, **kwargs).arguments
    return _digest_tree({name: list(v) if type(v) is tuple else v for name, v in bound.items()}, False).hex()


def digest_of_pickle(data: bytes, buffers: Sequence[bytes] = ()) -> str:
    try:
        return _PickleReader(data, buffers).digest_all().hex()
    except (RecursionError, pickle.UnpicklingError):
        # It is too deep for this walk, or makes instances of a class that only its own code can find.
        return _hash("pickle", [data, *buffers]).hex()


def _hash(kind: str, parts: Iterable[Any]) -> bytes:
    return hashlib.sha256(pack_tree([kind, *parts])).digest()[:16]


def _tag_of(tree: Any) -> int | None:
    return (
        tree[0].code
        if type(tree) is list and tree and type(tree[0]) is ExtType and not tree[0].data
        else None
    )


def _digest_tree(tree: Any, ordered: bool) -> bytes:
    """`ordered` is true inside the form of a library's or a user's type, where a dict's order may matter."""
    if type(tree) is dict:
        return _hash("dict", _digest_pairs(tree.items(), ordered))
    if type(tree) is not list or PLAIN_TYPES.issuperset(map(type, tree)):
        return _hash("plain", [tree])
    match tag := _tag_of(tree):
        case Tag.SET | Tag.FROZENSET:
            return _hash("set", [tag, *sorted(_digest_tree(each, ordered) for each in tree[1:])])
        case Tag.DICT | Tag.COUNTER | Tag.DEFAULT_DICT:
            start = _FIRST_PAIR_AT[Tag(tag)]
            pairs = zip(tree[start::2], tree[start + 1 :: 2], strict=True)
            return _hash("mapping", [tree[:start], *_digest_pairs(pairs, ordered)])
        case Tag.REF:
            ref = DESCRIPTION_CODEC.decode(tree[1])
            return _hash("ref", [ref.kind, ref.id, ref.key])
        case Tag.PICKLE if all(type(view[1]) is bytes for view in tree[1:]):  # and none is a shared value
            return _hash("pickle", [digest_of_pickle(tree[1][1], [view[1] for view in tree[2:]])])
    ordered |= tag in (Tag.LIBRARY, Tag.REGISTERED)
    return _hash("list", [_digest_tree(each, ordered) for each in tree])


def _digest_pairs(pairs: Iterable[tuple[Any, Any]], ordered: bool) -> list[bytes]:
    digests = [_digest_tree(key, ordered) + _digest_tree(value, ordered) for key, value in pairs]
    return digests if ordered else sorted(digests)


class _Inert:
    """Stands in for an object in a pickle, and records what the pickle does with it."""

    parts: list[Any]

    def __setstate__(self, state: Any) -> None:
        self.parts.append(("state", state))

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.append(("item", key, value))

    def extend(self, items: list[Any]) -> None:
        self.parts += [("append", each) for each in items]

    def __call__(self, /, *args: Any) -> Any:
        make: Any = type(self)
        return make(self, *args)


class _PickleReader(pickle.Unpickler):
    """Loads a pickle with a stand-in for each class and function."""

    def __init__(self, data: bytes, buffers: Sequence[bytes]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._made: list[Any] = []
        self._digests: dict[tuple[int, bool], bytes] = {}

    def find_class(self, module: str, name: str) -> Any:
        return self._stand_in(name, [module, name])

    def digest_all(self) -> bytes:
        root = self._digest(value := self.load(), False)
        # A pickle also makes calls whose results it drops, such as those that give a function its globals.
        made = reversed(self._made)
        dropped = [self._digest(each, True) for each in made if (id(each), True) not in self._digests]
        del value  # only now, because the digests are remembered by id
        return _hash("pickle", [root, *dropped])

    def _stand_in(self, name: str, parts: list[Any]) -> type:
        def call(cls: type[_Inert], /, *args: Any, **kwargs: Any) -> Any:
            if name == "_builtin_type":
                return self._stand_in(args[0], list(args))
            kept = [each for n, each in enumerate(args) if n not in _INCIDENTAL_ARGUMENTS.get(name, ())]
            if name in _MAKERS_OF_CLASSES:
                return self._stand_in("class", kept)
            made = object.__new__(cls)
            made.parts = [cls, kept, kwargs]
            self._made.append(made)
            return made

        return type(name, (_Inert,), {"__new__": call, "parts": parts})

    def _digest(self, value: Any, ordered: bool) -> bytes:
        if type(value) in PLAIN_TYPES or isinstance(value, bytearray | memoryview):
            return _hash(type(value).__name__, [value])
        ordered |= isinstance(value, _Inert | type)
        if (key := (id(value), ordered)) not in self._digests:
            self._digests[key] = _hash("cycle", [len(self._digests)])
            self._digests[key] = _hash(type(value).__name__, self._digest_parts(value, ordered))
        return self._digests[key]

    def _digest_parts(self, value: Any, ordered: bool) -> list[Any]:
        if isinstance(value, dict):
            pairs = [self._digest(key, ordered) + self._digest(each, ordered) for key, each in value.items()]
            return pairs if ordered else sorted(pairs)
        items = [self._digest(each, ordered) for each in getattr(value, "parts", value)]
        if isinstance(value, _Inert) and type(value).parts == _PICKLED_TARGET:
            _ticket, description = value.parts[1]
            _, ref = description.parts[-1]
            return [ref["kind"], ref["id"], ref["key"]]
        return sorted(items) if isinstance(value, set | frozenset) else items
