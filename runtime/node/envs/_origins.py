"""Making the installer's errors cite the user's own files. uv only sees flattened copies of them."""

import re
from collections.abc import Mapping, Sequence

from runtime.model._env_spec import Packages

_MOST_CITED = 4
_SUBJECT = re.compile(r"\./(\d+/[^\s\[]+)|(\w[\w.-]*)")


def cite_origins(problem: str, packages: Packages, copies: Mapping[str, Sequence[str]]) -> str:
    """Start `problem` with the files and lines that it is about. `copies` are the files that uv read."""
    origins = dict(zip((*packages.requirements, *packages.constraints), packages.origins, strict=False))
    blamed = []
    for path, lines in copies.items():
        # uv shows a path relative to its current directory if it can.
        copy = rf"`?[^\s`]*(?<![^\s`/]){re.escape(path)}`?"
        blamed += [lines[int(number) - 1] for number in re.findall(rf"{copy}:(\d+)", problem)]
        problem = re.sub(rf"{copy}(:\d+)*", "the requirements", problem)
    blamed = blamed or [line for line in origins if _is_mentioned(line, problem)]
    places = list(dict.fromkeys(origins[line] for line in blamed if origins.get(line)))
    return f"{'; '.join(places[:_MOST_CITED])}: {problem}" if places else problem


def _is_mentioned(line: str, problem: str) -> bool:
    subject = _SUBJECT.match(line)
    if subject is None:
        return False
    if subject[1]:
        return f"/{subject[1]}" in problem
    name = "[-_.]+".join(map(re.escape, re.split(r"[-_.]+", subject[2])))
    return bool(re.search(rf"(?<![\w./-]){name}(?![\w/-])", problem, re.IGNORECASE))
