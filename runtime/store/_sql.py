"""What SQLite and Postgres have in common, so that each statement is written once.

A statement marks its parameters with `?`, and what differs between the two with a field in braces:

- `{for_update}` and `{for_share}` lock the rows that are read, and `{unless_locked}` skips locked ones.
- `{among} SELECT ... {end}` is `IN (SELECT ...)`, run as a look-up for each row that the subquery gives.
- `{bytes}` and `{serial}` are the types of bytes and of an id, and `{empty}` is no bytes.
- `{greatest}` is the function that returns its highest argument.
- `{row}` is the hidden column that has a row's address.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

from actors.basics import dataclass
from runtime.base._errors import StoreUnavailable

Row: TypeAlias = tuple[Any, ...]
Rows: TypeAlias = Callable[[], list[Row]]
"""A statement's result. Postgres is sent all the statements so far, in one round trip, when one is called."""

Purpose: TypeAlias = Literal["read", "write", "long read", "long write"]
"""A long transaction has no time limits, and a long read sees the store as it was at one moment."""


@dataclass(frozen=True, eq=False)
class ForEach:
    """A statement that reads many rows of values from the table `given`.

    Postgres runs it once, on arrays. SQLite has no round trips to save, and runs it once for each row.
    """

    columns: str
    """The names and Postgres types of the columns of `given`, as in "key bytea, shard int"."""
    statement: str

    @property
    def names_and_types(self) -> list[list[str]]:
        return [column.split() for column in self.columns.split(",")]


@dataclass(frozen=True)
class Format:
    """A set of tables with a version of its own."""

    name: str
    application_id: int
    """Marks an SQLite file as having these tables."""
    migrations: tuple[tuple[str, ...], ...]
    """The statements of migration N upgrade the tables from version N - 1 to version N."""
    tables: tuple[str, ...]

    def explain_newer(self, place: object, version: int) -> str:
        return (
            f"{place} has version {version} of the {self.name}, and this release reads up to "
            f"{len(self.migrations)}; upgrade trio-actors."
        )


class WorthRepeating(StoreUnavailable):
    """Nothing was written, and the cause has probably passed, as when an idle connection had been cut."""


class Refused(StoreUnavailable):
    """Postgres is there, and turned the transaction down, as when its disk is full. Nothing was written."""


class Transaction(ABC):
    @abstractmethod
    def run(self, statement: str, *values: object) -> Rows: ...

    @abstractmethod
    def run_each(self, each: ForEach, given: Sequence[Row], *values: object) -> Rows:
        """Run nothing if nothing is `given`."""

    @abstractmethod
    def stream(self, statement: str) -> Generator[Row, None, None]:
        """Read a result of any size, in a long read."""

    @abstractmethod
    def now(self) -> Callable[[], float]:
        """Read the store's clock, in seconds since 1970."""

    @abstractmethod
    def end_writes(self) -> None:
        """Promise that only reads follow, so that Postgres can commit and give up its locks first."""

    @abstractmethod
    def exclude_writers(self, tables: Sequence[str]) -> None:
        """Keep every other transaction from changing these tables, until this one ends."""

    @abstractmethod
    def end_paused_lockers(self, table: str) -> None:
        """Roll back the other transactions that have locked a row of `table` and wait for their client."""

    @abstractmethod
    def end_paused_writers(self, tables: Sequence[str]) -> None:
        """Roll back those that have changed or locked a row, and have waited too long for their client."""

    @abstractmethod
    def skip_ids(self, table: str, used: int) -> int:
        """Make the table's new ids higher than `used`, and return the highest that it may have used."""


class Database(ABC):
    """One connection, for one thread at a time."""

    @abstractmethod
    def transaction(self, purpose: Purpose) -> AbstractContextManager[Transaction]:
        """Commit when the block ends, unless it raises. The database's errors become `StoreUnavailable`."""

    @abstractmethod
    def close(self) -> None: ...


def to_bytes(text: str) -> bytes:
    """Users' text is stored as bytes, because a text column refuses NUL and lone surrogates."""
    return text.encode(errors="surrogatepass")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogatepass")
