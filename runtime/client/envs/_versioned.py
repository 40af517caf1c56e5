"""Project folders that take their version from Git, as with setuptools-scm.

A node gets no repository, so it could learn neither the version nor which files Git tracks. Such a project's
source distribution is therefore built here, and has both.
"""

import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from runtime.base._errors import EnvSetupFailed
from runtime.base._pip_settings import plan_installation
from runtime.base._secrets import credentials_in, redact

_BUILD_SECONDS = 600
_BUILD_FILES = "pyproject.toml", "setup.py", "setup.cfg"
_VERSION_TOOLS = re.compile(
    rb"(setuptools|flit|use)[-_]scm|hatch[-_]vcs|versioneer|versioningit|(dynamic|git|vcs)[-_]versioning"
    rb"|source\s*=\s*['\"]scm"
)
_LIST_VARIABLES = {
    "--index-url": ("UV_INDEX_URL", " "),
    "-i": ("UV_INDEX_URL", " "),
    "--extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "--find-links": ("UV_FIND_LINKS", ","),
    "-f": ("UV_FIND_LINKS", ","),
}


def needs_repository(folder: Path) -> bool:
    files = [folder / name for name in _BUILD_FILES if (folder / name).is_file()]
    is_in_repository = any((each / ".git").exists() for each in (folder, *folder.parents))
    return is_in_repository and any(_VERSION_TOOLS.search(each.read_bytes()) for each in files)


def build_sources(
    project: Path,
    scratch: Path,
    options: Sequence[str],
    here: Mapping[str, str],
    chosen: Mapping[str, str],
    secrets: Iterable[str],
) -> dict[str, Path]:
    """Return the files of the project's source distribution, unpacked in `scratch`, by their names in it.

    `options` are the requirements' option lines, which may name the index that has the build's tools.
    """
    from uv import find_uv_bin

    out = Path(tempfile.mkdtemp(dir=scratch))
    plan = plan_installation(options, here, chosen, out)
    command = [find_uv_bin(), "build", "--sdist", "--no-progress", "--color=never", f"--out-dir={out}"]
    command += [f"--python={sys.executable}", *(["--no-index"] if "--no-index" in plan.lines else [])]
    # An index may have credentials, which anyone could read on a command line.
    variables = plan.variables | {"UV_NO_WRAP": "1"}
    for line in plan.lines:
        option, value = re.split(r"[\s=]+|$", line, maxsplit=1)
        if option in _LIST_VARIABLES:
            name, separator = _LIST_VARIABLES[option]
            if name != "UV_INDEX_URL" or name not in variables:
                variables[name] = separator.join(filter(None, [variables.get(name), value]))
    try:
        subprocess.run(
            [*command, project],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=variables,
            timeout=_BUILD_SECONDS,
            check=True,
        )
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        output = "\n".join((error.stderr or b"").decode(errors="replace").splitlines()[-30:])
        hidden = {*secrets, *chosen.values(), *credentials_in(" ".join(variables.values()))}
        raise EnvSetupFailed(
            f"{project} takes its version from Git, so its source distribution is built on this machine, "
            f"and that failed. Mend the build, or name a wheel instead.\n{redact(output, hidden)}"
        ) from None
    return _unpack(next(out.glob("*.tar.gz")), out)


def _unpack(archive: Path, folder: Path) -> dict[str, Path]:
    """The archive itself has timestamps, so shipping it would cause a new build at every use."""
    files = {}
    with tarfile.open(archive) as opened:
        for number, member in enumerate(opened):
            if member.isfile() and (content := opened.extractfile(member)):
                files[member.name.partition("/")[2]] = file = folder / str(number)
                file.write_bytes(content.read())
                file.chmod(0o600 | member.mode & 0o100)
    return files
