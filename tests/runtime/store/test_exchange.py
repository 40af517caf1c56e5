"""The contract of a batch, on both stores."""

import random
from collections import defaultdict

import trio

from runtime.model.keyed._contents import Backlog, KeyContents
from runtime.model.keyed._keys import encode_key, shard_of
from runtime.model.keyed._records import Commit, Failure, Load, Loaded, Poll, Receipt, Release, Timer
from tests.runtime.store.conftest import NAME, Owner, post, run_sql

SHARD = shard_of(b"a")


def timer(seconds, arguments=b""):
    return Timer(seconds, "ring", arguments)


def arguments_of(polled):
    return [each.arguments for each in polled.due]


async def test_a_commit_is_loaded_back_and_its_repeat_changes_nothing(me, store):
    receipts = [Receipt(b"call", b"result"), Receipt(b"m-17", b"result", b"digest")]
    first = me.turn(b"a", receipts=receipts, state=b"one", posts=[post(b"b")])
    assert (await me.send(first, first, me.turn(b"a", state=b"two"))).verdicts == ["committed"] * 3
    other = await Owner(store, "other").seize_all()
    assert (await me.send(first)).verdicts == ["committed"]

    assert await other.load(b"a", b"call", b"unknown", b"m-17") == Loaded("loaded", b"two", receipts)
    assert await other.load(b"b", b"call") == Loaded("loaded")
    assert len((await other.poll()).due) == 1
    assert await (await Owner(store, deployment="others").seize_all()).load(b"a") == Loaded("loaded")


async def test_a_replaced_owner_is_fenced(me, store):
    await me.commit(b"a", state=b"one", timers={"t": timer(0)})
    other = Owner(store, "other", living=["me"])
    assert (await other.send(claims=[SHARD])).claimed == {}
    assert (await other.send(seizures=[SHARD])).claimed == {SHARD: me.epoch(b"a") + 1}

    turns = me.turn(b"a", state=b"two", posts=[post(b"b")]), Commit(b"a", me.epoch(b"a")), me.turn(b"b")
    assert (await me.send(*turns)).verdicts == ["fenced", "fenced", "committed"]
    assert await me.load(b"a") == Loaded("fenced")
    polled = await me.poll()
    assert (polled.due, polled.lost) == ([], [SHARD])
    await me.send(releases=[Release(SHARD, me.epoch(b"a"))])
    assert (await other.load(b"a")).state == b"one"
    assert SHARD in (await me.send(claims=[SHARD])).claimed, "the other is not among the living"


async def test_a_hold_keeps_one_key_until_it_ends_or_its_holder_dies(me, store):
    neighbours = [key for n in range(5000) if shard_of(key := b"%d" % n) == SHARD]
    free, abandoned = neighbours[:2]
    await me.send(releases=[Release(SHARD, me.epoch(b"a"), [b"a", abandoned])])
    other = Owner(store, "other", living=["me"])
    await other.send(claims=[SHARD])
    assert [(await other.load(key)).status for key in (b"a", free)] == ["held", "loaded"]
    assert await me.commit(free, state=b"late") == "fenced"

    assert (await me.send(me.turn(b"a", state=b"held"), unholds=[b"a"])).verdicts == ["committed"]
    assert (await other.load(b"a")).state == b"held"
    assert await me.commit(b"a", state=b"late") == "fenced"

    other.living = []
    assert (await other.load(abandoned)).status == "loaded"
    assert await me.commit(abandoned, state=b"late") == "fenced"


async def test_timers_are_replaced_cancelled_and_never_early(me):
    await me.commit(b"a", timers={"now": timer(0, b"old"), "later": timer(3600), "never": timer(60)})
    polled = await me.poll()
    [old] = polled.due
    assert (old.key, old.lane, old.timer, old.method) == (b"a", "", "now", "ring")
    assert 50 < polled.next_seconds <= 60

    await me.commit(b"a", timers={"now": timer(0, b"new"), "never": None})
    assert await me.commit(b"a", handles=old.id, state=b"stale") == "withdrawn"
    assert (await me.poll(busy=[(b"a", "")])).due == []
    [new] = (await me.poll()).due
    assert new.id > old.id
    assert await me.commit(b"a", handles=new.id, timers={"now": timer(7200)}) == "committed"
    polled = await me.poll()
    assert polled.due == []
    assert 3500 < polled.next_seconds <= 3600
    assert (await me.load(b"a")).state is None


async def test_the_commits_of_one_batch_see_each_other(me):
    await me.commit(b"a", timers={"x": timer(0), "y": timer(0)}, posts=[post(b"a")])
    x, y, sent = sorted((await me.poll()).due, key=lambda each: each.timer or "z")
    outcome = await me.send(
        me.turn(b"a", state=b"one", timers={"x": None, "z": timer(0)}),
        me.turn(b"a", handles=x.id),
        me.turn(b"a", deletes=True, timers={"kept": timer(0)}),
        me.turn(b"a", handles=y.id),
        me.turn(b"a", handles=sent.id),
        me.turn(b"a", handles=sent.id),
        loads=[Load(b"a", me.epoch(b"a"), True)],
    )
    assert outcome.verdicts == ["committed", "withdrawn"] * 3
    assert outcome.loaded == [Loaded("loaded")]
    assert [each.timer for each in (await me.poll()).due] == ["kept"]


async def test_a_failing_post_holds_back_its_own_lane_alone(me, store):
    odd = "\0\udc80'%" * 1000
    await me.commit(
        b"s", posts=[post(b"a", b"1", odd), post(b"a", b"2", odd), post(b"a", b"3", receiver=b"ref")]
    )
    first, second, third = sorted((await me.poll()).due, key=lambda each: each.id)
    assert (first.lane, first.arguments, second.arguments, third.receiver) == (odd, b"1", b"2", b"ref")

    await me.send(failures=[Failure(first.id, 2, "boom\0", 60)])
    polled = await me.poll()
    assert arguments_of(polled) == [b"3"]
    assert 50 < polled.next_seconds <= 60
    backlog = await store.backlog(NAME)
    assert (backlog.posts, backlog.timers, backlog.failing) == (3, 0, 1)
    assert (backlog.oldest_failure.attempts, backlog.oldest_failure.error) == (2, "boom\0")

    assert not await store.remove_pending("others", first.id)
    assert [await store.remove_pending(NAME, first.id) for _ in range(2)] == [True, False]
    assert arguments_of(await me.poll(busy=[(b"a", "sender")])) == [b"2"]


async def test_a_failing_timer_does_not_hold_back_the_others(me, store):
    await me.commit(b"a", timers={"bad": timer(-100, b"bad"), "good": timer(-50, b"good")})
    bad, _ = (await me.poll()).due
    assert await store.seconds_until_due(NAME) < -99
    await me.send(failures=[Failure(bad.id, 1, "boom", 60)])
    assert arguments_of(await me.poll()) == [b"good"]
    assert (await store.backlog(NAME)).overdue == 1
    assert (await store.seconds_until_due("others"), await store.backlog("others")) == (None, Backlog())


async def test_a_long_backlog_shares_a_poll_with_other_lanes(me):
    await me.commit(b"s", posts=[post(b"a", b"%d" % n) for n in range(50)])
    await me.commit(b"s", posts=[post(b"b", b"other")])
    assert arguments_of(await me.poll(limit=4)) == [b"0", b"1", b"other"]


async def test_a_poll_looks_past_crowded_keys_and_lanes(me):
    await me.commit(b"s", posts=[post(b"a", b"0"), post(b"b", b"1", "slow"), post(b"c", b"2")])
    outcome = await me.send(poll=Poll(me.epochs, [], 1, [b"a"], ["slow"]))
    assert arguments_of(outcome.polled) == [b"2"]


async def test_a_reply_stops_before_it_grows_large(me):
    large, keys = bytes(100_000), [b"a", b"b", b"c"]
    await me.send(*(me.turn(key, state=large, posts=[post(key, large)]) for key in keys))
    outcome = await me.send(loads=[Load(key, me.epoch(key), True) for key in keys])
    assert [each.state for each in outcome.loaded] == [large] * 2
    assert arguments_of(await me.poll()) == [large] * 2
    await me.commit(b"a", state=large * 3)
    assert (await me.load(b"a")).state == large * 3


async def test_expired_receipts_are_absent_and_are_pruned_a_few_at_a_time(me, place):
    await me.commit(b"a", receipts=[Receipt(b"%d" % n, b"old") for n in range(100)])
    await me.commit(b"a", receipts=[Receipt(b"kept", b"", b"digest")])
    run_sql(place, "UPDATE keyed_receipts SET expires = expires - 3600")
    assert [each.id for each in (await me.load(b"a", b"99", b"kept")).receipts] == [b"kept"]
    await me.commit(b"a", receipts=[Receipt(b"99", b"new")], state=b"again")
    assert await me.load(b"a", b"99") == Loaded("loaded", b"again", [Receipt(b"99", b"new")])
    assert run_sql(place, "SELECT count(*) FROM keyed_receipts") == [(101 - 34,)]


async def test_keys_are_any_text_and_are_listed_by_prefix(me, store):
    longest = random.Random(0).randbytes(512).hex()
    texts = ["%", "a", "a\0", "a\0b", "a%", "a_", "ab", "a\udc80", "a\U0010ffff", "b'; --", longest]
    keys = sorted(map(encode_key, texts))
    kinds = [{"state": b""}, {"timers": {longest[::-1]: timer(9), "x": timer(9)}}]
    await me.send(*(me.turn(key, **kinds[n % 2]) for n, key in enumerate(keys[1:])))
    await me.commit(b"only a receipt", posts=[post(keys[0])])

    found = []
    while page := await store.list_keys(NAME, b"", found[-1] if found else b"", 2):
        found += page
    assert found == keys
    for prefix in b"a", b"a\0", b"%", b"a_", b"c":
        assert await store.list_keys(NAME, prefix, b"", 99) == [key for key in keys if key.startswith(prefix)]


async def test_deleting_a_key_directly_fences_its_owner(me, store):
    await me.commit(b"a", state=b"one", timers={"t": timer(9, b"x")}, posts=[post(b"a"), post(b"b")])
    contents = await store.read_key(NAME, b"a")
    assert (contents.state, [each.timer for each in contents.pending]) == (b"one", ["t", None])
    assert [await store.delete_key(NAME, b"a") for _ in range(2)] == [True, False]
    assert await me.commit(b"a", state=b"back") == "fenced"
    assert await store.read_key(NAME, b"a") == KeyContents()
    assert await store.list_keys(NAME, b"", b"", 9) == [b"b"]


async def test_owners_that_post_to_each_other_at_once_lose_nothing(store):
    keys, count = [b"a", b"b", b"c"], 15
    received = defaultdict(list)

    async def run(key):
        owner = Owner(store, key.decode())
        await owner.send(claims=[shard_of(key)])
        sent, due, others = 0, [], [each for each in keys if each != key]
        while sent < count or due or sum(len(received[key, each.decode()]) for each in others) < 2 * count:
            turns = [owner.turn(key, handles=each.id) for each in due]
            if sent < count:
                turns.append(owner.turn(key, posts=[post(each, bytes([sent]), owner.id) for each in others]))
                sent += 1
            assert set((await owner.send(*turns)).verdicts) <= {"committed"}
            for each in due:
                received[key, each.lane] += each.arguments
            due = (await owner.poll()).due

    with trio.fail_after(60):
        async with trio.open_nursery() as nursery:
            for key in keys:
                nursery.start_soon(run, key)
    assert list(received.values()) == [list(range(count))] * 6
    assert await store.seconds_until_due(NAME) is None
