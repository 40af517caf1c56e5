"""Cutting a process's output into lines of text."""

import codecs
import math
import re

_PROGRESS_SECONDS = 2.0
_CURSOR_UP = "\x1b[A"  # how tqdm returns from an inner bar
_MAX_LINE = 16 * 1024
_LINE_END = re.compile(r"(\r\n|\r|\n)")


class Redrawn(str):
    """A line that ends in CR, so that the next would replace it on a terminal, as in a progress bar."""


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
        *parts, self._unfinished = _LINE_END.split(self._unfinished + rest)
        lines: list[str] = [
            Redrawn(line) if end == "\r" else line for line, end in zip(parts[::2], parts[1::2], strict=True)
        ]
        return lines + self.finish() if len(self._unfinished) > _MAX_LINE else lines

    def finish(self) -> list[str]:
        unfinished, self._unfinished = self._unfinished, ""
        return [unfinished] if unfinished else []


class ProgressThinner:
    """Passes on a progress bar once in a while, and its last state. A bar is redrawn many times a second."""

    def __init__(self) -> None:
        self._next_time = -math.inf
        self._held: list[str] = []

    def thin(self, lines: list[str], now: float) -> list[str]:
        kept = []
        for line in lines:
            text = line.replace(_CURSOR_UP, "")
            if not isinstance(line, Redrawn):
                kept += [text] if text else self._held or [text]
                self._held = []
            elif text.strip() and now >= self._next_time:
                kept.append(text)
                self._next_time, self._held = now + _PROGRESS_SECONDS, []
            elif text.strip():
                self._held = [text]
        return kept

    def finish(self, lines: list[str]) -> list[str]:
        return lines or self._held
