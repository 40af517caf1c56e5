"""Whether a head belongs with the others that use its database. No I/O and no clock."""

from collections.abc import Sequence

from runtime.base._tls import is_secure
from runtime.store._lease import HeadRecord


def find_conflict(own: HeadRecord, heads: Sequence[HeadRecord]) -> str | None:
    """Return why `own` must not join `heads`, and the remedy. A head that has joined is not asked again."""
    if any(each.id == own.id for each in heads):
        return None
    return next(filter(None, (_conflict(own, other) for other in heads)), None)


def _conflict(own: HeadRecord, other: HeadRecord) -> str | None:
    subject = f"The head at {other.url} uses the same database"
    if other.fingerprint != own.fingerprint:
        return (
            f"{subject}, and has another token; set RUNTIME_TOKEN to what `runtime token` prints there, or "
            "give this cluster a database of its own."
        )
    if other.protocol != own.protocol:
        return (
            f"{subject}, and runs trio-actors {other.release}, which cannot work with this {own.release}; "
            "run one release in the whole cluster."
        )
    if other.url == own.url:
        return f"{subject} and the same address; give each head a --host that the other machines can reach."
    if is_secure(other.url) != is_secure(own.url):
        return f"{subject}, and only one of the two has TLS; give every head the TLS files, or none."
    return None
