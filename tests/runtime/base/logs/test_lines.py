"""Cutting output into lines."""

from runtime.base.logs._lines import LineSplitter, ProgressThinner


def test_the_lines_do_not_depend_on_how_the_bytes_arrive():
    data = "one\r\n\r\né\r50%\r\n\nlast".encode()
    for size in range(1, len(data) + 1):
        splitter, lines = LineSplitter(), []
        for start in range(0, len(data), size):
            lines += splitter.feed(data[start : start + size]) + splitter.feed(b"")
        assert lines + splitter.finish() == ["one", "", "é", "50%", "", "last"], size


def test_a_progress_bar_is_passed_on_now_and_then_and_at_its_end():
    splitter, bars, shown = LineSplitter(), ProgressThinner(), []
    for step in range(1, 41):
        shown += bars.thin(splitter.feed(f"\r{step}".encode()), now=step / 8)
    shown += bars.thin(splitter.feed(b"\nplain\n\nlast\r"), now=5)
    assert shown + bars.finish(splitter.finish()) == ["1", "17", "33", "40", "plain", "", "last"]
