"""Code as it is sent to a worker: the name of a class or function, and the files that it needs."""

import hashlib
import shutil
import tempfile
import weakref
from dataclasses import field
from pathlib import Path

import actors
from actors.basics import dataclass

# A file in the bundle that lists modules to import besides the target's. Decoding a message never
# imports, so the classes of a constructor's arguments must be there beforehand.
PRELOAD_FILE = ".preload"
# A file that holds the pickled classes and functions that have no source file.
DEFINITIONS_FILE = ".definitions"
# A file that lists the executable files, separated by NUL. It is not unpacked.
EXECUTABLES_FILE = ".trio-actors-executables"


@dataclass(frozen=True)
class CodePath:
    """Where a worker finds a class or function."""

    module: str
    """`__main__` for something defined in the script."""
    qualname: str
    bundle: str | None
    """The bundle's digest, or None if everything is installed."""
    script: str | None = None
    """The main script's path inside the bundle, if the worker needs it."""


@dataclass(frozen=True)
class Bundle:
    """A project's own files, by their POSIX paths relative to one entry of `sys.path`."""

    digest: str
    files: dict[str, bytes] = field(repr=False)


# Many classes and functions come from one project, so they share one copy of its bundle.
_bundles: weakref.WeakValueDictionary[str, Bundle] = weakref.WeakValueDictionary()


def bundle_of(files: dict[str, bytes]) -> Bundle:
    digest = digest_of(files)
    return _bundles.setdefault(digest, Bundle(digest, files))


def digest_of(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        for part in (name.encode(), files[name]):
            digest.update(len(part).to_bytes(8))
            digest.update(part)
    return digest.hexdigest()[:32]


def unpack(bundle: Bundle, cache: Path) -> Path:
    """Write the bundle to `cache/digest`, unless it is there. That folder is never seen half written."""
    for name in bundle.files:
        if "\0" in name or {"", ".", ".."} & set(name.split("/")):
            raise actors.SpawnFailed(f"The code bundle has the path {name!r}, which is not inside it.")
    if digest_of(bundle.files) != bundle.digest:
        raise actors.SpawnFailed(f"The code bundle's files do not match its digest, {bundle.digest!r}.")

    folder = cache / bundle.digest
    if folder.is_dir():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".unpacking-", dir=cache))
    try:
        files = dict(bundle.files)
        executables = set(files.pop(EXECUTABLES_FILE, b"").decode().split("\0"))
        for parent in {name.rpartition("/")[0] for name in files}:
            (draft / parent).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            with open(f"{draft}/{name}", "wb") as file:
                file.write(content)
            if name in executables:
                (draft / name).chmod(0o755)
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # otherwise someone else got there first, with the same files
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder
