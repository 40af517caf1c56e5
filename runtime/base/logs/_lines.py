"""Cutting a process's output into lines of text."""

import codecs
import re

_MAX_LINE = 16 * 1024
_LINE_END = re.compile(r"\r\n|\r|\n")


class LineSplitter:
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""
        self._after_return = False

    def feed(self, data: bytes | bytearray) -> list[str]:
        text = self._decoder.decode(data)
        # A CR ends a line at once, for progress bars. If the next piece starts with its LF, that is dropped.
        rest = text.removeprefix("\n") if self._after_return else text
        self._after_return = text.endswith("\r") if text else self._after_return
        *lines, self._unfinished = _LINE_END.split(self._unfinished + rest)
        return lines + self.finish() if len(self._unfinished) > _MAX_LINE else lines

    def finish(self) -> list[str]:
        unfinished, self._unfinished = self._unfinished, ""
        return [unfinished] if unfinished else []
