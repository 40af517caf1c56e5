"""Flattening `Env.pip` and the files that it leads to, so that a node needs none of the caller's paths."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from runtime.base._errors import EnvSetupFailed
from runtime.base._secrets import VARIABLE, redact
from runtime.base._text import decode_text

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])[\s=]*(.*)")
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9+]*://")
_NAMED_FILE = re.compile(r"[\w.-]+\s*(\[[^\]]*\])?\s*@\s*(file:.*|[./~].*)")
_PLACE_AND_REST = re.compile(r"(.*?)(\[[^\]/]*\])?(\s*;.*|\s+--hash.*)?")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_REQUIREMENTS_FILES = (".txt", ".in", ".lock", ".pip")
_OTHER_TOOLS_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "environment.yml", "environment.yaml")


class Requirements:
    """Collects the lines of `Env.pip`. Relative paths are tried in the current folder, then `working_dir`."""

    def __init__(self, working_dir: Path | None, variables: Mapping[str, str]) -> None:
        self.requirements: list[str] = []
        self.constraints: list[str] = []
        self.local: dict[str, Path] = {}
        """The files and folders to ship, by the names that the lines now use for them."""
        self.secrets: set[str] = set()
        self._folders = [Path.cwd(), *filter(None, [working_dir])]
        self._variables = variables
        self._read: set[tuple[Path, bool]] = set()

    def add(self, entries: Iterable[str]) -> None:
        try:
            for entry in entries:
                self._add_entry(entry)
        except EnvSetupFailed as error:
            raise EnvSetupFailed(redact(str(error), self.secrets)) from None

    def files(self) -> list[Path]:
        """List the requirements files and archives that the entries have led to so far."""
        return [*(file for file, _ in self._read), *filter(Path.is_file, self.local.values())]

    def _add_entry(self, entry: str) -> None:
        if os.path.basename(entry) in _OTHER_TOOLS_FILES:
            # Passed on as a requirement, this name could install a stranger's package from the index.
            raise EnvSetupFailed(f"pip cannot read {entry}; name a project's folder, or a requirements file.")
        if entry.lower().endswith(_REQUIREMENTS_FILES) and not entry.startswith("-"):
            self._add_line(f"-r {entry}", self.requirements, None, "pip")
        else:
            self._add_text(entry, self.requirements, None)

    def _add_text(self, text: str, lines: list[str], file: Path | None) -> None:
        unfinished = ""
        for number, line in enumerate([*text.splitlines(), ""], start=1):
            line = unfinished + _COMMENT.sub("", line.replace("\ufeff", "").replace("\xa0", " ")).rstrip()
            unfinished = line[:-1] if line.endswith("\\") else ""
            if line.strip() and not line.endswith("\\"):
                line = VARIABLE.sub(self._fill_in, line.strip())
                self._add_line(line, lines, file, f"{file}, line {number}" if file else "pip")

    def _add_line(self, line: str, lines: list[str], file: Path | None, where: str) -> None:
        option, value = found.groups() if (found := _OPTION.fullmatch(line)) else (None, line)
        if option is None or option in ("-e", "--editable"):
            lines.append(self._requirement(_unquote(value), file, where))
        elif _REMOTE.match(value):
            lines.append(line)
        elif option in ("-r", "--requirement"):
            self._add_file(self._find(_unquote(value), file, where), lines)
        elif option in ("-c", "--constraint"):
            self._add_file(self._find(_unquote(value), file, where), self.constraints)
        elif option in ("-f", "--find-links"):
            folder = self._look_for(_unquote(value), file)
            lines += self._ship_archives(folder) if folder else [line]
        else:
            lines.append(line)

    def _fill_in(self, reference: re.Match[str]) -> str:
        """Expand one `${NAME}`. A variable that is not set here is left for the node to expand."""
        if reference[1] not in self._variables:
            return reference[0]
        self.secrets.add(value := self._variables[reference[1]])
        return value

    def _add_file(self, file: Path, lines: list[str]) -> None:
        key = file.resolve(), lines is self.constraints
        if key not in self._read:
            self._read.add(key)
            # Bytes that are not UTF-8 can only be in a comment, so replacing them is harmless.
            self._add_text(decode_text(file.read_bytes(), errors="replace"), lines, file)

    def _requirement(self, line: str, file: Path | None, where: str) -> str:
        named = _NAMED_FILE.fullmatch(line)
        parts = _PLACE_AND_REST.fullmatch(named[2] if named else line)
        assert parts is not None
        place, extras, rest = parts[1], (named and named[1]) or parts[2] or "", parts[3] or ""
        if not named and "://" in place and not place.startswith("file:"):
            return line
        if place.startswith((".", "~", "file:")) or "/" in place or place.endswith(_ARCHIVES):
            path = self._find(place, file, where)
            # The installer parses a wheel's file name, so keep it. A folder's name may be unsafe in a line.
            name = f"{len(self.local)}/{path.name if path.is_file() else 'project'}"
            self.local[name] = path
            return f"./{name}{extras} {rest}".strip()
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            if "${" not in line:
                Requirement(line.partition(" --")[0])
        except InvalidRequirement as error:
            problem = f"{line!r} is not a requirement: {str(error).splitlines()[0]}"
            raise EnvSetupFailed(
                f"{where}: {problem}. Write one to an entry or line, as in emoji==2.14.1 or ./my.whl."
            ) from None
        return line

    def _ship_archives(self, folder: Path) -> list[str]:
        name = str(len(self.local))
        archives = [path for path in sorted(folder.iterdir()) if path.name.endswith(_ARCHIVES)]
        self.local.update({f"{name}/{path.name}": path for path in archives})
        return [f"--find-links ./{name}"] if archives else []

    def _look_for(self, place: str, file: Path | None) -> Path | None:
        place = unquote(urlsplit(place).path) if place.startswith("file:") else os.path.expanduser(place)
        folders = [file.parent, *self._folders] if file else self._folders
        paths = (folder / each for folder in folders for each in (place, place.replace("\\", "/")))
        return next((Path(os.path.abspath(path)) for path in paths if os.path.exists(path)), None)

    def _find(self, place: str, file: Path | None, where: str) -> Path:
        path = self._look_for(place, file)
        if path is None:
            folder = file.parent if file else self._folders[0]
            raise EnvSetupFailed(f"{where}: there is no {place} (looked from {folder}).")
        return path


def _unquote(value: str) -> str:
    return value[1:-1] if value[:1] in ("'", '"') and value[0] == value[-1] else value
