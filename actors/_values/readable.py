"""Showing an encoded value to a person, without its classes. This imports nothing that the bytes name."""

import math
import struct
from typing import Any

from actors._values.extensions import EXTENSIONS
from actors._values.packing import Tag, tag_of, unpack_tree

_BYTES_SHOWN = 64
_FIRST_ITEM = {Tag.TUPLE: 1, Tag.SET: 1, Tag.FROZENSET: 1, Tag.DEQUE: 2}
_FIRST_PAIR = {Tag.DICT: 1, Tag.ORDERED_DICT: 1, Tag.COUNTER: 1, Tag.DEFAULT_DICT: 2, Tag.STATE_DICT: 2}
_EXTENSIONS = {each.tag: each for each in EXTENSIONS}


def as_readable(data: bytes) -> Any:
    """Return data that JSON can hold. A record becomes its fields, and what has no such form becomes text."""
    try:
        return _readable(unpack_tree(data))
    except Exception:  # Damaged bytes can fail in the unpacker, or in the constructor of any value.
        return f"<{len(data):,} bytes that cannot be read>"


def _readable(tree: Any) -> Any:
    if (tag := tag_of(tree)) is not None:
        return _readable_tagged(tag, tree)
    if type(tree) is list:
        return list(map(_readable, tree))
    if type(tree) is dict:
        return {str(name): _readable(each) for name, each in tree.items()}
    if type(tree) is bytes:
        return (
            repr(tree) if len(tree) <= _BYTES_SHOWN else f"{tree[:_BYTES_SHOWN]!r}... ({len(tree):,} bytes)"
        )
    if type(tree) is int and tree.bit_length() > 4096:  # Python refuses to print a huge one in decimal.
        return hex(tree)
    is_plain = tree is None or type(tree) in (bool, int, str) or (type(tree) is float and math.isfinite(tree))
    return tree if is_plain else str(tree)


def _readable_tagged(tag: Tag, tree: list[Any]) -> Any:
    if tag in _FIRST_ITEM:
        return _readable(tree[_FIRST_ITEM[tag] :])
    if tag in _FIRST_PAIR:
        items = _readable(tree[_FIRST_PAIR[tag] :])
        pairs = list(zip(items[::2], items[1::2], strict=True))
        named = {str(key): each for key, each in pairs}
        return named if len(named) == len(pairs) else [list(pair) for pair in pairs]
    match tag:
        case Tag.RECORD | Tag.ENUM | Tag.REGISTERED | Tag.DUMPED_MODEL:
            return _readable(tree[2])
        case Tag.RECORDS:
            columns = _readable(tree[2])
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        case Tag.FLOATS:
            return _readable(list(struct.unpack(f"<{len(tree[1]) // 8}d", tree[1])))
        case Tag.KEYWORDS:
            return _readable([*tree[2:], tree[1]])
        case Tag.BYTEARRAY | Tag.MEMORYVIEW:
            return _readable(tree[1])
        case Tag.ARRAY | Tag.ARRAY_SCALAR:
            return f"<array of {tree[1]}, with the shape {tree[2]}>"
        case Tag.REF:
            return f"<ref to {_readable(unpack_tree(tree[1]))['label']}>"
        case Tag.LIBRARY:
            return f"<{tree[1]}>"
    return str(_join(tree)) if tag in _EXTENSIONS else f"<{tag.name.lower()}>"


def _join(tree: Any) -> Any:
    tag = tag_of(tree)
    return tree if tag is None else _EXTENSIONS[tag].join(*map(_join, tree[1:]))
