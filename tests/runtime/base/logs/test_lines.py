"""Cutting output into lines."""

from runtime.base.logs._lines import LineSplitter


def test_the_lines_do_not_depend_on_how_the_bytes_arrive():
    data = "one\r\n\r\né\r50%\r\n\nlast".encode()
    for size in range(1, len(data) + 1):
        splitter, lines = LineSplitter(), []
        for start in range(0, len(data), size):
            lines += splitter.feed(data[start : start + size]) + splitter.feed(b"")
        assert lines + splitter.finish() == ["one", "", "é", "50%", "", "last"], size
