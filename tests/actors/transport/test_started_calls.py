from actors._transport.started_calls import (
    _SLOTS,
    STARTED_CALLS_BYTES,
    StartedCalls,
    StartedCallsSnapshot,
    started_calls_key,
)


def test_the_table_in_shared_memory_proves_what_never_started():
    memory = memoryview(bytearray(STARTED_CALLS_BYTES))
    started_calls = StartedCalls(memory)
    started_calls.started("link", "actor", 7, newest_received=9)
    started_calls.started("link", "actor", 5, newest_received=9)
    started = StartedCallsSnapshot.read(memory)
    assert [started.may_include(started_calls_key("link", "actor"), id) for id in (5, 7, 8)] == [
        True,
        True,
        False,
    ]
    assert not started.may_include(started_calls_key("link", "other actor"), 1)
    assert not started.may_include(started_calls_key("other link", "actor"), 1)


def test_an_empty_snapshot_proves_nothing():
    assert StartedCallsSnapshot({}).may_include(started_calls_key("link", "actor"), 1)


def test_overflow_never_proves_too_much():
    started_calls = StartedCalls()
    started_calls.started("link", "first", 50, newest_received=50)
    for number in range(_SLOTS):
        started_calls.started("link", str(number), 60, newest_received=60)
    first = started_calls_key("link", "first")
    assert StartedCallsSnapshot.read(started_calls.memory).may_include(first, 50)
    started_calls.started("link", "first", 40, newest_received=60)
    started = StartedCallsSnapshot.read(started_calls.memory)
    assert started.may_include(first, 50)
    assert not started.may_include(first, 61)
