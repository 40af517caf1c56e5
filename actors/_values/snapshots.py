"""Encoding a value for a segment, and decoding the segment in the process that made it."""

from functools import partial
from typing import Any

from actors._values.codec import Slot
from actors._values.packing import pack_tree, set_aside, unpack_tree
from actors._values.payloads import MultipartPayload
from actors._values.references import RefContext
from actors._values.segments import Segment, lay_out, same_bytes
from actors._values.shared import BorrowedBuffers, read_segment

_SLOT = Slot(Any, "share")


class EncodedValue:
    """A value that is laid out as a segment. It borrows the value's buffers, so write it out at once.

    A segment must not name another. `may_name` is for finding out, from `has_names`, whether a value holds
    something that is shared already.
    """

    def __init__(self, value: Any, context: RefContext, *, may_name: bool = False) -> None:
        self._context = context
        self._buffers = buffers = BorrowedBuffers()
        buffers.may_name = may_name
        tree = _SLOT.convert(_SLOT.write, value, "value", context, buffers)
        self._head = pack_tree(set_aside(tree, buffers) if type(tree) is bytes else tree)
        self.data_bytes = len(self._head) + sum(map(len, buffers))
        self.has_names = buffers.has_names
        self.pieces, self.size = lay_out(self._head, buffers)

    def equals(self, segment: Segment) -> bool:
        if segment.size != self.size:
            return False
        view = segment.view(0, segment.size)
        return all(same_bytes(view[start : start + len(part)], part) for start, part in self.pieces)

    def decode_copy(self) -> Any:
        """Decode a value that is too small to be worth a segment."""
        tree = unpack_tree(MultipartPayload(self._head, self._buffers))
        return _SLOT.convert(_SLOT.read, tree, "value", self._context, None)


def decode_segment(segment: Segment, context: RefContext) -> Any:
    return _SLOT.convert(partial(read_segment, read=_SLOT.read), segment, "value", context, None)
