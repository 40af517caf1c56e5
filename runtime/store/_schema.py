"""The key store's tables. Times are seconds since 1970 on the store's own clock."""

from runtime.store._sql import Format

_VERSION_1 = (
    """CREATE TABLE keyed_states (
        deployment TEXT NOT NULL, key {bytes} NOT NULL, state {bytes} NOT NULL, PRIMARY KEY (deployment, key)
    )""",
    """CREATE TABLE keyed_shards (
        deployment TEXT NOT NULL, shard INTEGER NOT NULL, epoch BIGINT NOT NULL, owner TEXT,
        PRIMARY KEY (deployment, shard)
    )""",
    """CREATE TABLE keyed_holds (
        deployment TEXT NOT NULL, key {bytes} NOT NULL, epoch BIGINT NOT NULL, owner TEXT NOT NULL,
        PRIMARY KEY (deployment, key, epoch)
    )""",
    """CREATE TABLE keyed_receipts (
        deployment TEXT NOT NULL, key {bytes} NOT NULL, id {bytes} NOT NULL,
        expires DOUBLE PRECISION NOT NULL, digest {bytes}, result {bytes} NOT NULL,
        PRIMARY KEY (deployment, id, key)
    )""",
    "CREATE INDEX keyed_receipts_by_expiry ON keyed_receipts (expires)",
    # `lane` is a digest of `lane_name`, which may be too long for an index. A lane is in the order of `place`
    # and then `id`. A timer's place is its due time, and a post's is 0, so that it keeps it when put off.
    """CREATE TABLE keyed_pending (
        id {serial}, deployment TEXT NOT NULL, key {bytes} NOT NULL, lane {bytes} NOT NULL,
        place DOUBLE PRECISION NOT NULL, due DOUBLE PRECISION NOT NULL, attempts INTEGER NOT NULL,
        timer {bytes}, lane_name {bytes} NOT NULL, method {bytes} NOT NULL, receiver {bytes}, error {bytes},
        arguments {bytes} NOT NULL
    )""",
    "CREATE INDEX keyed_pending_by_lane ON keyed_pending (deployment, key, lane, place, id)",
    "CREATE UNIQUE INDEX keyed_timers ON keyed_pending (deployment, key, timer) WHERE timer IS NOT NULL",
    "CREATE INDEX keyed_timers_by_due ON keyed_pending (deployment, due) WHERE lane = {empty}",
    "CREATE INDEX keyed_posts_by_due ON keyed_pending (deployment, due) WHERE timer IS NULL",
    "CREATE INDEX keyed_failing ON keyed_pending (deployment, id) WHERE attempts > 0",
    # One row for each lane that has messages, with the due time of its first. A poll reads these, so a long
    # backlog in one lane costs it nothing.
    """CREATE TABLE keyed_lanes (
        deployment TEXT NOT NULL, key {bytes} NOT NULL, lane {bytes} NOT NULL, shard INTEGER NOT NULL,
        due DOUBLE PRECISION, PRIMARY KEY (deployment, key, lane)
    )""",
    "CREATE INDEX keyed_lanes_by_due ON keyed_lanes (deployment, due, shard)",
)

KEY_STORE = Format(
    "key store",
    application_id=int.from_bytes(b"TAks"),
    migrations=(_VERSION_1,),
    tables=("keyed_shards", "keyed_holds", "keyed_lanes", "keyed_pending", "keyed_states", "keyed_receipts"),
)
