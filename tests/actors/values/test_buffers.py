"""The memory of large buffers is used again while a link carries arrays, and never while it is in use."""

import weakref

import numpy

from actors._transport.transfers import OutgoingTransfers
from actors._values import buffers


def test_memory_is_reused_once_it_is_free_and_until_the_link_is_idle(monkeypatch):
    monkeypatch.setattr(buffers, "_pool", lambda: None)
    transfers = OutgoingTransfers(print)
    transfers.note_array()
    part = numpy.frombuffer(view := buffers.allocate(1_000_000), numpy.uint8)[10:20]
    block = weakref.ref(view.obj)
    del view
    assert buffers.allocate(1_000_000).obj is not block()
    del part
    both = [buffers.allocate(999_999), buffers.allocate(1_000_001)]
    assert [len(each) for each in both] == [999_999, 1_000_001]
    assert any(each.obj is block() for each in both)
    del both
    while transfers.may_hold_pages:
        assert block() is not None
        transfers.note_heartbeat()
    assert block() is None
