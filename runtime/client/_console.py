"""The actor that shows, on a client's terminal, what the client's actors print."""

import sys

from runtime.base._text import for_terminal, show_passing_line
from runtime.services._console import ConsoleService, Line


class Console(ConsoleService):
    async def show(self, label: str, lines: list[Line]) -> None:
        show_passing_line("")
        for text, is_error in lines:
            file = sys.stderr if is_error else sys.stdout
            encoding = file.encoding or "utf-8"
            line = for_terminal(f"[{label}] {text}").encode(encoding, "backslashreplace").decode(encoding)
            print(line, file=file)
        sys.stdout.flush()
