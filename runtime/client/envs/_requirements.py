"""Flattening `Env.pip` and the files that it leads to, so that a node needs none of the caller's paths."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from runtime.base._errors import EnvSetupFailed
from runtime.base._secrets import VARIABLE, redact
from runtime.base._text import closest, decode_text
from runtime.model._env_spec import Packages

_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION = re.compile(r"(--[a-z-]+|-[a-zA-Z])[\s=]*(.*)")
_REMOTE = re.compile(r"(?!file:)[a-z][a-z0-9+]*://")
_NAMED_FILE = re.compile(r"[\w.-]+\s*(\[[^\]]*\])?\s*@\s*(file:.*|[./~].*)")
_PLACE_AND_REST = re.compile(r"(.*?)(\[[^\]/]*\])?(\s*;.*|\s+--hash.*)?")
_NEXT_OPTION = re.compile(r"\s+(?=--[a-z]|-[a-z]\s)")
_HASH = re.compile(r"\s--hash[\s=]")
_UV_ARCHIVES = ".whl", ".zip", ".tar.gz"
_ARCHIVES = *_UV_ARCHIVES, ".tar", ".tgz", ".tar.bz2", ".tbz", ".tar.xz", ".txz", ".tlz", ".tar.lzma"
_REQUIREMENTS_FILES = (".txt", ".in", ".lock", ".pip")
_PROJECT_FILES = ("pyproject.toml", "setup.py")
_OTHER_TOOLS_FILE = re.compile(
    r"pyproject\.toml|setup\.(py|cfg)|(environment|conda)\.ya?ml|pylock(\.[\w-]+)?\.toml|Pipfile(\.lock)?"
    r"|(uv|poetry|pdm|pixi)\.lock|pixi\.toml"
)
_OPTIONS = (
    *("--requirement", "--constraint", "--editable", "--index-url", "--extra-index-url", "--no-index"),
    *("--find-links", "--no-binary", "--only-binary", "--prefer-binary", "--pre", "--trusted-host"),
    *("--require-hashes", "--no-require-hashes", "--use-feature", "--all-releases", "--only-final"),
    *("-r", "-c", "-e", "-i", "-f"),
)
_IGNORED_OPTIONS = "--prefer-binary", "--use-feature"
"""uv has no counterpart, and a build works without them."""


class _Line(NamedTuple):
    text: str
    origin: str
    """The file and line that it came from, or "" for an entry of `Env.pip`."""


class Requirements:
    """Collects the lines of `Env.pip`. Relative paths are tried in the current folder, then `working_dir`."""

    def __init__(self, working_dir: Path | None, variables: Mapping[str, str]) -> None:
        self.requirements: list[_Line] = []
        self.constraints: list[_Line] = []
        self.options_here: list[str] = []
        """The options about indexes, as an installer on this machine needs them."""
        self.local: dict[str, Path] = {}
        """The files and folders to ship, by the names that the lines now use for them."""
        self.secrets: set[str] = set()
        self._folders = [Path.cwd(), *filter(None, [working_dir])]
        self._working_dir = working_dir
        self._variables = variables
        self._hash_options: set[str] = set()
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

    def packages(self, wheels: str | None) -> Packages:
        """Describe what has been collected. `wheels` is the digest of the bundle of `local`."""
        has_hash = any(_HASH.search(each.text) for each in self.requirements)
        return Packages(
            tuple(each.text for each in self.requirements),
            tuple(each.text for each in self.constraints),
            wheels,
            secrets=tuple(sorted(self.secrets)),
            require_hashes="--require-hashes" in self._hash_options or (has_hash and not self._hash_options),
            origins=tuple(each.origin for each in (*self.requirements, *self.constraints)),
        )

    def _add_entry(self, entry: str) -> None:
        if entry.lower().endswith(_REQUIREMENTS_FILES) and not entry.startswith("-"):
            self._add_option("-r", entry, f"-r {entry}", self.requirements, None, "")
        else:
            self._add_text(entry, self.requirements, None)

    def _add_text(self, text: str, lines: list[_Line], file: Path | None) -> None:
        unfinished, first = "", 1
        for number, line in enumerate([*text.splitlines(), ""], start=1):
            first = first if unfinished else number
            line = unfinished + _COMMENT.sub("", line.replace("\ufeff", "").replace("\xa0", " ")).rstrip()
            unfinished = line[:-1] if line.endswith("\\") else ""
            if line.strip() and not line.endswith("\\"):
                line = VARIABLE.sub(self._fill_in, line.strip())
                self._add_line(line, lines, file, f"{file}, line {first}" if file else "")

    def _add_line(self, line: str, lines: list[_Line], file: Path | None, where: str) -> None:
        if not _OPTION.fullmatch(line):
            lines.append(_Line(self._requirement(_unquote(line), file, where), where))
            return
        # pip takes several options on a line, and uv takes one.
        for part in [line] if line.startswith(("-e", "--editable")) else _NEXT_OPTION.split(line):
            found = _OPTION.fullmatch(part)
            assert found is not None
            option, value = _full_option(found[1], where), _unquote(found[2])
            if (option, value) != found.groups():
                part = f"{option} {value}".strip()
            self._add_option(option, value, part, lines, file, where)

    def _add_option(
        self, option: str, value: str, line: str, lines: list[_Line], file: Path | None, where: str
    ) -> None:
        if option in ("-e", "--editable"):
            lines.append(_Line(self._requirement(value, file, where), where))
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            lines = self.requirements if option in ("-r", "--requirement") else self.constraints
            if _REMOTE.match(value):
                self.requirements.append(_Line(line, where))
            else:
                _refuse_other_tools_file(value, where)
                self._add_file(self._find(value, self._beside(file), where), lines)
        elif option in ("--require-hashes", "--no-require-hashes"):
            self._hash_options.add(option)
        elif option in ("-f", "--find-links") and (found := self._look_for(value, self._beside(file))):
            self.options_here.append(f"--find-links {found[0].as_uri()}")
            self.requirements += [_Line(each, where) for each in self._ship_archives(found[0])]
        elif option not in _IGNORED_OPTIONS:
            line = "--pre" if (option, value) == ("--all-releases", ":all:") else line
            self.options_here.append(line)
            # As in pip, an option in a constraints file applies to the whole installation.
            self.requirements.append(_Line(line, where))

    def _fill_in(self, reference: re.Match[str]) -> str:
        """Expand one `${NAME}`. A variable that is not set here is left for the node to expand."""
        if reference[1] not in self._variables:
            return reference[0]
        self.secrets.add(value := self._variables[reference[1]])
        return value

    def _add_file(self, file: Path, lines: list[_Line]) -> None:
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
        _refuse_other_tools_file(place, where)
        if place.startswith((".", "~", "file:")) or "/" in place or place.lower().endswith(_ARCHIVES):
            path = self._find_installable(place, file, where)
            name = f"{len(self.local)}/{_shipped_name(path)}"
            self.local[name] = path
            return f"./{name}{extras} {rest}".strip()
        if place == line and any(map(Path.is_file, self._look_for(place, self._beside(file)))):
            # Passed on as a requirement, this name could install a stranger's package from the index.
            raise _mistake(
                where,
                f"{place} is a file here. To read it as a requirements file, write '-r {place}'. "
                f"For the package of that name, write '{place}>=0'.",
            )
        from packaging.requirements import InvalidRequirement, Requirement

        try:
            if "${" not in line:
                Requirement(line.partition(" --")[0])
        except InvalidRequirement as error:
            problem = f"{line!r} is not a requirement: {str(error).splitlines()[0]}"
            advice = "Write one to an entry or line, as in emoji==2.14.1 or ./my.whl."
            raise _mistake(where, f"{problem}. {advice}") from None
        return line

    def _ship_archives(self, folder: Path) -> list[str]:
        name = str(len(self.local))
        archives = [path for path in sorted(folder.iterdir()) if path.name.endswith(_UV_ARCHIVES)]
        self.local.update({f"{name}/{path.name}": path for path in archives})
        return [f"--find-links ./{name}"] if archives else []

    def _beside(self, file: Path | None) -> list[Path]:
        return [file.parent, *self._folders] if file else self._folders

    def _look_for(self, place: str, folders: list[Path]) -> list[Path]:
        if _REMOTE.match(place):
            return []
        place = unquote(urlsplit(place).path) if place.startswith("file:") else os.path.expanduser(place)
        paths = (folder / each for folder in folders for each in (place, place.replace("\\", "/")))
        return [Path(os.path.abspath(path)) for path in paths if os.path.exists(path)]

    def _find(self, place: str, folders: list[Path], where: str) -> Path:
        if not (paths := self._look_for(place, folders)):
            raise _mistake(where, f"there is no {place} (looked from {folders[0]}).")
        return paths[0]

    def _find_installable(self, place: str, file: Path | None, where: str) -> Path:
        # pip starts from the current folder, so "-e ." in requirements/dev.txt means the project above it.
        folders = self._folders
        if file is not None:
            is_in_working_dir = self._working_dir is not None and file.is_relative_to(self._working_dir)
            folders = [*(folders[1:] if is_in_working_dir else folders[:1]), file.parent, *folders]
        first = self._find(place, folders, where)
        if path := next(filter(_is_installable, self._look_for(place, folders)), None):
            return path
        if first.is_dir():
            raise _mistake(where, f"{first} is not a project: it has no pyproject.toml or setup.py.")
        raise _mistake(
            where, f"{first} is not a wheel or a source archive. For a requirements file, write '-r {place}'."
        )


def _shipped_name(path: Path) -> str:
    """The installer parses a wheel's file name, so keep it. Other names may be unsafe in a line."""
    if path.is_dir():
        return "project"
    if path.name.endswith(_UV_ARCHIVES) and (path.suffix == ".whl" or path.name.split() == [path.name]):
        return path.name
    return "source.zip" if path.suffix.lower() == ".zip" else "source.tar.gz"


def _is_installable(path: Path) -> bool:
    if path.is_dir():
        return any((path / name).is_file() for name in _PROJECT_FILES)
    return path.name.lower().endswith(_ARCHIVES)


def _refuse_other_tools_file(place: str, where: str) -> None:
    if _OTHER_TOOLS_FILE.fullmatch(os.path.basename(place)):
        raise _mistake(
            where,
            f"{place} is not a requirements file; name a project's folder, or export a requirements file "
            "with the tool that uses it, as in `uv export -o requirements.txt`.",
        )


def _full_option(written: str, where: str) -> str:
    """As in pip, the start of a long option's name stands for it."""
    matches = [written] if written in _OPTIONS else [each for each in _OPTIONS if each.startswith(written)]
    if len(matches) != 1:
        guess = f"; did you mean {close}?" if (close := closest(written, _OPTIONS)) else "."
        raise _mistake(where, f"{written} is not an option of a requirements file{guess}")
    return matches[0]


def _mistake(where: str, problem: str) -> EnvSetupFailed:
    return EnvSetupFailed(f"{where or 'pip'}: {problem}")


def _unquote(value: str) -> str:
    return value[1:-1] if value[:1] in ("'", '"') and value[0] == value[-1] else value
