"""The lease that says which head leads, and the list of heads. Times are on the database's own clock.

The database is the only judge, so the heads need no consensus and never compare their clocks.
"""

from dataclasses import astuple

from actors.basics import dataclass
from runtime.store._head_schema import raise_epoch
from runtime.store._sql import Format, Transaction

_VERSION_1 = (
    """CREATE TABLE head_lease (
        epoch BIGINT NOT NULL, holder TEXT NOT NULL, seat TEXT NOT NULL, url TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL, cluster TEXT NOT NULL
    )""",
    "INSERT INTO head_lease VALUES (0, '', '', '', 0, '')",
    """CREATE TABLE head_candidates (
        id TEXT PRIMARY KEY, seat TEXT NOT NULL, url TEXT NOT NULL, dashboard TEXT NOT NULL,
        fingerprint TEXT NOT NULL, release TEXT NOT NULL, protocol INTEGER NOT NULL,
        expires DOUBLE PRECISION NOT NULL
    )""",
)

HEAD_LEASE = Format(
    "heads' lease",
    application_id=int.from_bytes(b"TAhl"),
    migrations=(_VERSION_1,),
    tables=("head_lease", "head_candidates"),
)

_FORGOTTEN_AFTER_SECONDS = 30 * 86_400.0
_ABSENT_HEADS_KEPT = 4


@dataclass(frozen=True)
class HeadRecord:
    id: str
    """Unique to one run of the head's process."""
    seat: str
    """The same for each process that runs from one home, on one machine, at one address."""
    url: str
    dashboard: str
    fingerprint: str
    """Tells whether two heads have the same token."""
    release: str
    protocol: int


@dataclass(frozen=True)
class Lease:
    epoch: int
    holder: str
    url: str
    has_expired: bool
    cluster: str
    """The id of the first head to use this database. It tells the cluster from others."""


@dataclass(frozen=True)
class Outlook:
    lease: Lease
    heads: list[HeadRecord]
    """Those that have signed in recently."""
    absent: list[str]
    """The URLs of the heads that left last. One of them may come back when all the others are down."""


def look(transaction: Transaction) -> Outlook:
    lease = transaction.run("SELECT epoch, holder, url, expires, cluster FROM head_lease")
    heads = transaction.run(
        "SELECT id, seat, url, dashboard, fingerprint, release, protocol, expires FROM head_candidates"
    )
    now = transaction.now()()
    [(epoch, holder, url, expires, cluster)] = lease()
    living = [HeadRecord(*row) for *row, until in sorted(heads()) if until > now]
    latest_first = dict.fromkeys(row[2] for row in sorted(heads(), key=lambda row: -row[-1]))
    absent = [each for each in latest_first if all(each != head.url for head in living)]
    return Outlook(Lease(epoch, holder, url, expires <= now, cluster), living, absent[:_ABSENT_HEADS_KEPT])


def free_locks(transaction: Transaction) -> None:
    """A head that is lost in the middle of a transaction would otherwise keep its rows locked for hours."""
    transaction.end_paused_writers(HEAD_LEASE.tables)


def arrive(transaction: Transaction, head: HeadRecord) -> None:
    transaction.run("UPDATE head_lease SET cluster = ? WHERE cluster = ''", head.id)
    # A head has its home's lock and its port, so an earlier one in its seat has ended.
    long_ago = transaction.now()() - _FORGOTTEN_AFTER_SECONDS
    transaction.run("DELETE FROM head_candidates WHERE seat = ? OR expires < ?", head.seat, long_ago)
    transaction.run("UPDATE head_lease SET expires = 0 WHERE seat = ?", head.seat)


def sign_in(transaction: Transaction, head: HeadRecord, seconds: float) -> None:
    _sign_in(transaction, head, transaction.now()() + seconds)


def sign_out(transaction: Transaction, head: HeadRecord) -> None:
    now = transaction.now()()
    transaction.run("UPDATE head_candidates SET expires = ? WHERE id = ? AND expires > ?", now, head.id, now)
    release(transaction, head)


def take(transaction: Transaction, head: HeadRecord, seconds: float) -> int | None:
    """Take the lease if it is free, and return the new epoch. From then on, no earlier leader can write."""
    held = transaction.run("SELECT holder, expires FROM head_lease {unless_locked}")
    now = transaction.now()()
    if not held():
        free_locks(transaction)
        return None
    [(holder, expires)] = held()
    if expires > now and holder != head.id:
        return None
    epoch = raise_epoch(transaction)
    update = "UPDATE head_lease SET epoch = ?, holder = ?, seat = ?, url = ?, expires = ?"
    transaction.run(update, epoch, head.id, head.seat, head.url, now + seconds)
    _sign_in(transaction, head, now + seconds)
    return epoch


def renew(transaction: Transaction, head: HeadRecord, epoch: int, seconds: float) -> Outlook:
    """Extend the lease, if it is still that of `epoch`."""
    expires = transaction.now()() + seconds
    transaction.run("UPDATE head_lease SET expires = ? WHERE epoch = ?", expires, epoch)
    _sign_in(transaction, head, expires)
    return look(transaction)


def release(transaction: Transaction, head: HeadRecord) -> None:
    transaction.run("UPDATE head_lease SET expires = 0 WHERE holder = ?", head.id)


def _sign_in(transaction: Transaction, head: HeadRecord, expires: float) -> None:
    transaction.run(
        "INSERT INTO head_candidates VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (id) DO UPDATE SET expires = excluded.expires",
        *astuple(head),
        expires,
    )
