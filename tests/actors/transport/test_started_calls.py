from actors._transport.started_calls import _SLOTS, MARKS_SIZE, Marks, Started, mark_key


def test_marks_in_shared_memory_prove_what_never_started():
    memory = memoryview(bytearray(MARKS_SIZE))
    marks = Marks(memory)
    marks.started("link", "actor", 7, newest_received=9)
    marks.started("link", "actor", 5, newest_received=9)
    started = Started.read(memory)
    assert [started.may_include(mark_key("link", "actor"), id) for id in (5, 7, 8)] == [True, True, False]
    assert not started.may_include(mark_key("link", "other actor"), 1)
    assert not started.may_include(mark_key("other link", "actor"), 1)


def test_reading_without_marks_proves_nothing():
    assert Started({}).may_include(mark_key("link", "actor"), 1)


def test_overflow_never_proves_too_much():
    marks = Marks()
    marks.started("link", "first", 50, newest_received=50)
    for number in range(_SLOTS):
        marks.started("link", str(number), 60, newest_received=60)
    first = mark_key("link", "first")
    assert Started.read(marks.memory).may_include(first, 50)
    marks.started("link", "first", 40, newest_received=60)
    started = Started.read(marks.memory)
    assert started.may_include(first, 50)
    assert not started.may_include(first, 61)
