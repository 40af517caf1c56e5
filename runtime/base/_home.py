"""The folder that holds one user's cluster state: token, logs, code, store and running daemons."""

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, field
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from actors.basics import dataclass
from runtime.base._daemon_records import DaemonRecord, OwnRecord, Role, read_daemons
from runtime.base._platform import machine_name
from runtime.base._records import draft_record, read_record, write_record
from runtime.base._settings import ConfigError
from runtime.base._tls import TlsFiles

T = TypeVar("T")

_IDLE_MACHINES_KEPT = 16


@dataclass(frozen=True)
class Listening:
    """The host and HTTP port of the last `runtime start`, so that the next one can reuse them."""

    host: str
    http_port: int
    options: dict[str, str] = field(default_factory=dict)
    """The options that the head and its node were started with, so that a later start can compare its own."""


@dataclass(frozen=True)
class _PostgresRecord:
    has_head: bool = False


@dataclass(frozen=True)
class KnownHeads:
    cluster: str = ""
    urls: list[str] = field(default_factory=list)

    def beside(self, urls: Sequence[str]) -> "KnownHeads":
        """Return these heads if they include any of `urls`, and otherwise none."""
        return self if set(self.urls) & set(urls) else KnownHeads()


class Home:
    """A `RUNTIME_HOME` folder. Reading a record from it never creates it.

    Machines may share one. What a start records is therefore kept in that machine's own folder, and again at
    the top, for the machines that have started nothing.
    """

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
        return read_record(self.path / "token.json", str, key="token")

    def ensure_token(self, proposal: str = "") -> str:
        """Return the token, first storing `proposal` or a random one if there is none. This is race-free."""
        while (token := self.read_token()) is None:
            file = self._make_folder() / "token.json"
            with draft_record(file, token=proposal or secrets.token_hex(32)) as draft:
                try:
                    os.link(draft, file)  # unlike a rename, this never replaces
                except FileExistsError:
                    if not file.exists():
                        raise ConfigError(f"{file} is a link to nothing; mend it or delete it.") from None
        _keep_private(self.path / "token.json")
        return token

    def forget_token(self) -> None:
        (self.path / "token.json").unlink(missing_ok=True)

    @property
    def agents(self) -> Path:
        """The folder in which this machine's node agents leave their addresses for their successors."""
        return self._make_machine_folder("agents")

    def store_keys(self) -> list[str]:
        """Return the keys with which this home's tokens have encrypted the head's store."""
        return read_record(self.path / "store-keys.json", list[str], key="keys") or []

    def set_store_keys(self, keys: list[str]) -> None:
        write_record(self._make_folder() / "store-keys.json", keys=keys)

    def tls_files(self) -> TlsFiles | None:
        """Return the files that the most recent head with TLS was given."""
        return self._read_for_client("tls.json", TlsFiles)

    def set_tls_files(self, files: TlsFiles) -> None:
        self._write_both("tls.json", **asdict(files))

    def head_url(self) -> str | None:
        """Return the URL of the head that runs here, or else of the last to start. It may have stopped."""
        return self._read_for_client("head.json", str, key="url")

    def own_head_url(self) -> str | None:
        """Return the URL at which this machine's head last listened."""
        return self._read_own("head.json", str, key="url")

    def set_head_url(self, url: str) -> None:
        self._write_both("head.json", url=url)

    def heads(self) -> KnownHeads:
        """Return what a node here last knew of its cluster's standby heads."""
        return read_record(self.path / "heads.json", KnownHeads) or KnownHeads()

    def set_heads(self, heads: KnownHeads) -> None:
        write_record(self._make_folder() / "heads.json", **asdict(heads))

    def postgres(self) -> str | None:
        """Describe the Postgres server that the last head used, if it used one. This has no password."""
        return read_record(self.path / "store.json", str, key="postgres")

    def has_head_in_postgres(self) -> bool:
        """Whether that server has the head's store too. In an earlier release, it had only keyed state."""
        return read_record(self.path / "store.json", _PostgresRecord) == _PostgresRecord(has_head=True)

    def set_postgres(self, description: str | None) -> None:
        if description is None:
            (self.path / "store.json").unlink(missing_ok=True)
        else:
            write_record(self._make_folder() / "store.json", postgres=description, has_head=True)

    def listening(self) -> Listening | None:
        return self._read_own("listening.json", Listening)

    def set_listening(self, listening: Listening) -> None:
        self._write_both("listening.json", **asdict(listening))

    def new_record(self, role: Role) -> OwnRecord:
        return OwnRecord(self._make_folder("daemons"), role)

    @contextlib.contextmanager
    def register(self, role: Role, **details: str) -> Iterator[None]:
        """List this process in `running` for the length of the block."""
        record = self.new_record(role)
        record.write(details)
        try:
            yield
        finally:
            record.remove()

    def running(self, role: Role | None = None) -> list[DaemonRecord]:
        """List this machine's living daemons, heads first. Supervisors are listed only if asked for."""
        roles = (role,) if role else ("head", "node", "store")
        return [
            each for each in read_daemons(self.path / "daemons") if each.role in roles and each.is_running()
        ]

    def lock_head(self, *, has_sqlite: bool = True) -> BinaryIO:
        """Take the lock that keeps out a second head. Use the result in a `with` block.

        A SQLite store is in the home, so it allows one head in all. Otherwise each machine may have one.
        """
        folder = self._make_folder() if has_sqlite else self._make_machine_folder()
        if lock := _try_lock(folder / "head.lock"):
            return lock
        where = "".join(
            f" (pid {each.pid})" if each.is_running() else f" (on {each.machine or 'another machine'})"
            for each in read_daemons(self.path / "daemons")
            if each.role == "head"
        )
        raise ConfigError(
            f"Another head{where} is already using {self.path}; end it with `runtime stop` on its "
            "machine, or set RUNTIME_HOME to another folder."
        )

    def try_lock_gpu(self, device: str) -> BinaryIO | None:
        """Take the lock that a node holds on each of the GPUs that it offers."""
        return _try_lock(self._make_machine_folder("gpus") / f"{device.replace('/', '-')}.lock")

    def try_lock_start(self) -> BinaryIO | None:
        """Take the lock that lets one command at a time see which daemons are missing and start them."""
        return _try_lock(self._make_machine_folder() / "start.lock")

    def _read_own(self, name: str, cls: type[T], *, key: str | None = None) -> T | None:
        """Fall back on the shared record, for release 0.1.0 and for a container with a new host name."""
        own = read_record(self.path / "machines" / machine_name() / name, cls, key=key)
        return own or read_record(self.path / name, cls, key=key)

    def _read_for_client(self, name: str, cls: type[T], *, key: str | None = None) -> T | None:
        if any(each.role == "head" or each.is_beside_head for each in self.running()):
            return self._read_own(name, cls, key=key)
        return read_record(self.path / name, cls, key=key)

    def _write_both(self, name: str, /, **fields: object) -> None:
        for folder in self._make_machine_folder(), self.path:
            write_record(folder / name, **fields)

    def _make_machine_folder(self, name: str = "") -> Path:
        machines = self._make_folder("machines")
        if not (machines / machine_name()).exists():
            # A container may have another name at each start.
            busy = {each.machine for each in read_daemons(self.path / "daemons")}
            with contextlib.suppress(OSError):
                idle = [each for each in machines.iterdir() if each.name not in busy]
                for folder in sorted(idle, key=os.path.getmtime)[:-_IDLE_MACHINES_KEPT]:
                    shutil.rmtree(folder)
        own = self._make_folder(f"machines/{machine_name()}")
        return self._make_folder(f"machines/{machine_name()}/{name}") if name else own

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


def _try_lock(file: Path) -> BinaryIO | None:
    # The file is never deleted, or two processes could each lock a different file of the same name.
    lock = file.open("ab")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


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
