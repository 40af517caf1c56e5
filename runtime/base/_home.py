"""The folder that holds one user's cluster state: token, logs, code, store and running daemons."""

import contextlib
import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import BinaryIO, Literal, Self, TypeVar

import cattrs

from runtime.base._platform import process_start
from runtime.base._settings import ConfigError
from runtime.base._tables import converter
from runtime.base._tls import TlsFiles

T = TypeVar("T")
Role = Literal["head", "node", "store"]

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class DaemonRecord:
    """A head, a node or a key store that was started from a home."""

    role: Role
    pid: int
    details: dict[str, str] = field(hash=False)
    started: str = field(repr=False)
    """The process's start stamp, which distinguishes it from a later process with the same pid."""

    @property
    def is_beside_head(self) -> bool:
        """Whether this is the node that was started together with the head."""
        return self.details.get("beside_head") == "True"

    def is_running(self) -> bool:
        return process_start(self.pid) == self.started

    def signal(self, sig: int) -> None:
        """Send a signal to the daemon, unless it has ended."""
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, sig)


@dataclass(frozen=True)
class Listening:
    """The host and HTTP port of the last `runtime start`, so that the next one can reuse them."""

    host: str
    http_port: int


@dataclass(frozen=True)
class _PostgresRecord:
    has_head: bool = False


class Home:
    """A `RUNTIME_HOME` folder. Reading a record from it never creates it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()

    @classmethod
    def default(cls) -> Self:
        """Return the home at `RUNTIME_HOME`, or else at `trio-actors` in the user's state directory."""
        if chosen := os.environ.get("RUNTIME_HOME"):
            return cls(chosen)
        state = os.environ.get("XDG_STATE_HOME", "")
        # The XDG specification says to ignore a relative path.
        return cls(Path(state if os.path.isabs(state) else "~/.local/state", "trio-actors"))

    def __repr__(self) -> str:
        return f"Home({str(self.path)!r})"

    @property
    def logs(self) -> Path:
        return self._make_folder("logs")

    @property
    def code(self) -> Path:
        """The cache of unpacked code bundles."""
        return self._make_folder("code")

    @property
    def envs(self) -> Path:
        """The cache of built environments. The first build creates this folder."""
        return self.path / "envs"

    @property
    def store(self) -> Path:
        """The head's database file."""
        return self._make_folder() / "head.sqlite"

    @property
    def key_store(self) -> Path:
        """The database file that has the state of keyed actors, unless they use Postgres."""
        return self._make_folder() / "keys.sqlite"

    def read_token(self) -> str | None:
        return _read(self.path / "token.json", str, key="token")

    def ensure_token(self, proposal: str = "") -> str:
        """Return the token, first storing `proposal` or a random one if there is none. This is race-free."""
        while (token := self.read_token()) is None:
            file = self._make_folder() / "token.json"
            with _temporary_record(file, token=proposal or secrets.token_hex(32)) as draft:
                try:
                    os.link(draft, file)  # unlike a rename, this never replaces
                except FileExistsError:
                    if not file.exists():
                        raise ConfigError(f"{file} is a link to nothing; mend it or delete it.") from None
        _keep_private(self.path / "token.json")
        return token

    def store_keys(self) -> list[str]:
        """Return the keys with which this home's tokens have encrypted the head's store."""
        return _read(self.path / "store-keys.json", list[str], key="keys") or []

    def set_store_keys(self, keys: list[str]) -> None:
        _write(self._make_folder() / "store-keys.json", keys=keys)

    def tls_files(self) -> TlsFiles | None:
        """Return the files that the most recent head with TLS was given."""
        return _read(self.path / "tls.json", TlsFiles)

    def set_tls_files(self, files: TlsFiles) -> None:
        _write(self._make_folder() / "tls.json", **asdict(files))

    def head_url(self) -> str | None:
        """Return the URL at which the head last listened. It may have stopped since."""
        return _read(self.path / "head.json", str, key="url")

    def set_head_url(self, url: str) -> None:
        _write(self._make_folder() / "head.json", url=url)

    def postgres(self) -> str | None:
        """Describe the Postgres server that the last head used, if it used one. This has no password."""
        return _read(self.path / "store.json", str, key="postgres")

    def has_head_in_postgres(self) -> bool:
        """Whether that server has the head's store too. In an earlier release, it had only keyed state."""
        return _read(self.path / "store.json", _PostgresRecord) == _PostgresRecord(has_head=True)

    def set_postgres(self, description: str | None) -> None:
        if description is None:
            (self.path / "store.json").unlink(missing_ok=True)
        else:
            _write(self._make_folder() / "store.json", postgres=description, has_head=True)

    def listening(self) -> Listening | None:
        return _read(self.path / "listening.json", Listening)

    def set_listening(self, listening: Listening) -> None:
        _write(self._make_folder() / "listening.json", **asdict(listening))

    @contextlib.contextmanager
    def register(self, role: Role, **details: str) -> Iterator[None]:
        """List this process in `running` for the length of the block."""
        pid = os.getpid()
        # No file name is used twice, so deleting a stale record can never remove a new one.
        file = self._make_folder("daemons") / f"{role}-{pid}-{secrets.token_hex(4)}.json"
        _write(file, role=role, pid=pid, started=process_start(pid), details=details)
        try:
            yield
        finally:
            file.unlink(missing_ok=True)

    def running(self, role: str | None = None) -> list[DaemonRecord]:
        """List the living daemons, heads first, or only those with `role`. Delete stale records."""
        daemons = []
        for file in sorted(self.path.glob("daemons/*.json")):
            try:
                daemon = _read(file, DaemonRecord)
            except _DamagedRecord:
                daemon = None
            if daemon and daemon.is_running():
                daemons.append(daemon)
            else:
                file.unlink(missing_ok=True)
        return [each for each in daemons if role in (None, each.role)]

    def lock_head(self, *, has_sqlite: bool = True) -> BinaryIO:
        """Take the lock that only one head of this home can hold. Use the result in a `with` block."""
        if lock := self._try_lock("head.lock"):
            return lock
        pids = "".join(f" (pid {daemon.pid})" for daemon in self.running("head"))
        raise ConfigError(
            f"Another head{pids} is already using {self.path}; end it with `runtime stop`, or "
            "set RUNTIME_HOME to another folder."
        )

    def lock_start(self) -> BinaryIO:
        """Take the lock that lets one command at a time see which daemons are missing and start them."""
        if lock := self._try_lock("start.lock"):
            return lock
        raise ConfigError(f"Another `runtime start` is under way in {self.path}; let it finish.")

    def _try_lock(self, name: str) -> BinaryIO | None:
        # The file is never deleted, or two processes could each lock a different file of the same name.
        lock = (self._make_folder() / name).open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def _make_folder(self, name: str = "") -> Path:
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self.path.stat()
            # A sticky folder, such as /tmp, is shared on purpose and must stay that way.
            if status.st_mode & 0o077 and not status.st_mode & 0o1000 and status.st_uid == os.geteuid():
                self.path.chmod(0o700)
            (self.path / name).mkdir(mode=0o700, exist_ok=True)
        except OSError as error:
            raise ConfigError(
                f"Cannot make the folder {self.path / name} ({error.strerror}); set RUNTIME_HOME to a "
                "folder that you can write to."
            ) from error
        return self.path / name


class _DamagedRecord(ConfigError):
    def __init__(self, file: Path) -> None:
        super().__init__(f"{file} is damaged; stop the cluster and delete it, and a new one will be made.")


def _keep_private(file: Path) -> None:
    """Check a file's owner and mode: a backup can lose the mode, and others can write to a shared folder."""
    status = file.stat()
    if status.st_uid not in (os.geteuid(), 0):
        raise ConfigError(f"{file} belongs to another user; set RUNTIME_HOME to a folder of your own.")
    if status.st_mode & 0o077:
        try:
            file.chmod(0o600)
        except OSError as error:
            raise ConfigError(f"Others can read {file} ({error.strerror}); make its mode 600.") from None


def _read(file: Path, cls: type[T], *, key: str | None = None) -> T | None:
    """Read the file's record, or one `key` of it, as a `cls`. Return None if there is no such file."""
    try:
        record = json.loads(file.read_bytes())
        if converter.structure(record["version"], int) <= _FORMAT_VERSION:
            return converter.structure(record if key is None else record[key], cls)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read {file} ({error.strerror}); check RUNTIME_HOME.") from error
    except (ValueError, TypeError, KeyError, cattrs.ClassValidationError):
        raise _DamagedRecord(file) from None
    raise ConfigError(
        f"{file} was written by a newer release; upgrade trio-actors, or set RUNTIME_HOME to another folder."
    )


def _write(file: Path, /, **fields: object) -> None:
    with _temporary_record(file, **fields) as draft:
        draft.replace(file)


@contextlib.contextmanager
def _temporary_record(file: Path, /, **fields: object) -> Iterator[Path]:
    """Write a record to a private (0600) temporary file beside `file`, for the caller to move into place."""
    fd, name = tempfile.mkstemp(dir=file.parent, prefix=f".{file.name}.", suffix=".draft")
    try:
        with open(fd, "w", encoding="utf-8") as draft:
            draft.write(json.dumps({"version": _FORMAT_VERSION, **fields}) + "\n")
            draft.flush()
            os.fsync(fd)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
