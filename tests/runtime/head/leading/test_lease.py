"""The heads' lease in a real Postgres, and which heads may share one."""

from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial

import pytest
import trio

import actors
from actors.wire import open_endpoint
from runtime.head.leading._candidate import Candidate
from runtime.head.leading._conflicts import find_conflict
from runtime.model._store_url import PostgresUrl
from runtime.store import _lease
from runtime.store._head_schema import HEAD_STORE
from runtime.store._lease import HEAD_LEASE, HeadRecord
from runtime.store._opening import open_database
from runtime.store._pool import PostgresPool
from tests.clusters import eventually
from tests.runtime.store.test_postgres import open_proxy

HEADS = [HeadRecord(f"id{n}", f"seat{n}", f"ws://head{n}:7420", "", "token", "0.2.0", 3) for n in range(4)]


async def test_of_heads_that_race_for_the_lease_one_wins_and_the_last_leader_cannot_renew(postgres_url):
    url, won = PostgresUrl(postgres_url), []

    async def race(head):
        for format in HEAD_STORE, HEAD_LEASE:  # They all start on an empty database.
            (await trio.to_thread.run_sync(open_database, url, format)).close()
        with closing(PostgresPool(url, HEAD_LEASE)) as own:
            if epoch := await own.transact("write", partial(_lease.take, head=head, seconds=600)):
                won.append((head, epoch))

    async with trio.open_nursery() as nursery:
        for head in HEADS:
            nursery.start_soon(race, head)
    [(first, epoch)] = won

    second = next(each for each in HEADS if each != first)
    with closing(PostgresPool(url, HEAD_LEASE)) as pool:
        write = partial(pool.transact, "write")
        assert (await write(partial(_lease.renew, head=first, epoch=epoch, seconds=0))).lease.has_expired
        assert (later := await write(partial(_lease.take, head=second, seconds=0))) > epoch
        lease = (await write(partial(_lease.renew, head=first, epoch=epoch, seconds=600))).lease
        assert (lease.epoch, lease.holder, lease.has_expired) == (later, second.id, True)


@pytest.mark.parametrize("seat", ["another", HEADS[0].seat])
async def test_a_leader_that_is_lost_in_mid_renewal_does_not_keep_the_lease_locked(
    postgres, postgres_url, seat
):
    """Postgres has no time-out for a client that falls silent between a statement and its sync."""
    url = PostgresUrl(postgres_url)
    for format in HEAD_STORE, HEAD_LEASE:
        open_database(url, format).close()
    async with open_proxy(postgres, postgres_url) as proxy:
        with closing(PostgresPool(proxy.url, HEAD_LEASE)) as old:
            epoch = await old.transact("write", partial(_lease.take, head=HEADS[0], seconds=0))
            proxy.trigger, proxy.fault = b"SELECT epoch, holder", "pause"
            renew = partial(_lease.renew, head=HEADS[0], epoch=epoch, seconds=600)
            async with actors.open_background() as nursery:
                nursery.start_soon(old.transact, "write", renew)
                await eventually(lambda: proxy.trigger is None)

        with closing(PostgresPool(url, HEAD_LEASE)) as new:
            successor = Candidate(replace(HEADS[1], seat=seat), new.transact, 3.0)
            async with successor.running(partial(open_endpoint, "token"), lambda *_: nullcontext()):
                with trio.fail_after(30):
                    await successor.changes.wait_until(lambda: successor.epoch > epoch)


@pytest.mark.parametrize(
    ("difference", "remedy"),
    [
        ({"fingerprint": "another"}, "set RUNTIME_TOKEN"),
        ({"protocol": 4, "release": "0.3.0"}, "trio-actors 0.2.0, which cannot work with this 0.3.0"),
        ({"url": HEADS[0].url}, "give each head a --host"),
        ({"url": "wss://head1:7420"}, "give every head the TLS files"),
    ],
)
def test_a_head_that_does_not_belong_is_told_the_remedy(difference, remedy):
    assert find_conflict(replace(HEADS[1], release="0.2.1"), HEADS[:1]) is None
    assert remedy in find_conflict(replace(HEADS[1], **difference), HEADS[:1])
