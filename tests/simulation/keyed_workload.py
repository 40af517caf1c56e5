"""What clients do with keyed actors while faults are injected, and the reading of the store afterwards."""

from contextlib import nullcontext, suppress
from functools import partial

import trio

import actors
import runtime
from actors.wire import as_readable
from runtime.client.keyed._store import key_store_of
from tests.simulation.caller import Caller, Pace
from tests.simulation.history import Asked, GaveUp, Plan, Saw, Stored, read, record
from tests.simulation.ledger import KEYS, NAME, REFUSAL, Ledger, SlowLedger

_WRITES = {"write": 8, "write_again": 2, "write_slowly": 2, "tell": 1, "fail": 1.5, "hang": 1}
_READS = {"read": 5, "peek": 2, "watch": 1}


class KeyedCaller(Caller):
    """Its two roles are as those of `Client`."""

    async def _keyed(self):
        """Deploy the ledger, and keep changing the deployment while using it."""
        if (handle := await self._deploy_ledger()) is None:
            return False
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_changing_ledger)
            await self._use_ledger(handle)
        return True

    async def _teller(self):
        """Use the ledger that another client deploys. That one may die first."""
        handle = await self._control("lookup", NAME, partial(self._cluster.lookup, Ledger, NAME))
        if handle is not None:
            await self._use_ledger(handle, may_be_gone=True)
        return self._calm.is_set()

    async def _deploy_ledger(self, version="v1", canary=None, **attempt):
        draw, beat = self._random, self._pace.beat
        elastic = runtime.Autoscale(min=0, max=3, target=1, down_after=beat)
        options = {"replicas": draw.choice((1, 2, 2, 3, elastic)), "canary": canary, "wait_for_node": True}
        cls = SlowLedger if version == "slow" else Ledger
        deploy = partial(self._cluster.deploy, cls, self._journal, version, name=NAME, drain_timeout=2 * beat)
        return await self._control("deploy keyed", NAME, partial(deploy, **options), **attempt)

    async def _keep_changing_ledger(self):
        draw, cluster = self._random, self._cluster
        while True:
            with trio.move_on_after(draw.uniform(0, 8 * self._pace.beat)):
                await self._calm.wait()
                return
            version = draw.choice(("v1", "v1", "v2", "slow"))
            [change] = draw.choices(("deploy", "canary", "undeploy"), (6, 2, 1))
            is_settled = False
            if change == "deploy":
                is_settled = await self._deploy_ledger(version, impatient=True) is not None
            elif change == "undeploy":
                await self._control("undeploy", NAME, partial(cluster.undeploy, NAME))
            elif await self._deploy_ledger(f"canary {next(self._numbers)}", 0.5) is not None:
                await self._rest()
                end = partial(draw.choice((cluster.promote, cluster.rollback)), NAME)
                is_settled, _ = await self._attempt("end canary", NAME, lambda _, end=end: end())
            while not is_settled:
                await self._rest()
                is_settled = await self._deploy_ledger(version) is not None

    async def _use_ledger(self, handle, may_be_gone=False):
        """Several tasks share a few keys until the calm. Then each key must take a turn."""
        keys = self._random.sample(KEYS, self._random.choice((1, 2, 4)))

        async def operate(done):
            await self._operate_on_key(handle, self._random.choice(keys))
            done.set()

        async def keep_operating():
            while not self._calm.is_set():
                # Calls that wait for a frozen owner must not keep all work from its successor.
                nursery.start_soon(operate, done := trio.Event())
                with trio.move_on_after(1.5 * self._pace.beat):
                    await done.wait()
                await trio.sleep(self._duration() + self._pace.beat / 10)

        async with trio.open_nursery() as nursery:
            for _ in range(self._random.choice((2, 3))):
                nursery.start_soon(keep_operating)
        for key in keys:
            while not await self._write(handle, key, "write", Plan()) and not may_be_gone:
                await self._rest()

    async def _operate_on_key(self, handle, key):
        draw, kinds = self._random, _WRITES | _READS
        [kind] = draw.choices(list(kinds), list(kinds.values()))
        if kind in _READS:
            await self._read(handle, key, kind)
        elif kind == "hang":
            with trio.move_on_after(draw.uniform(0, self._pace.beat)):
                await self._write(handle, key, "write", self._plan(hangs=True))
        elif kind == "fail":
            await self._write(handle, key, "write", self._plan(fails=True))
        elif kind == "tell" or draw.random() < 0.65:
            await self._write(handle, key, kind, self._plan())
        else:
            entry, plan = f"{self._name}:entry{next(self._numbers)}", self._plan()
            repeat = partial(self._write, handle, key, kind, plan, entry)
            async with trio.open_nursery() as nursery:
                for _ in range(draw.choice((1, 1, 2))):
                    nursery.start_soon(repeat)
            await self._rest()
            await repeat()

    def _plan(self, fails=False, hangs=False):
        draw, beat = self._random, self._pace.beat
        payments = [(draw.choice(KEYS), draw.randint(1, 99)) for _ in range(draw.choice((0, 0, 0, 1, 1, 3)))]
        delays = None, 0, draw.uniform(0, beat), draw.uniform(0, 6 * beat)
        timers = {draw.choice("ab"): draw.choice(delays) for _ in range(draw.choice((0, 0, 1, 2)))}
        seconds = 1e6 if hangs else self._duration() / 2
        return Plan(seconds, payments, timers, beat if draw.random() < 0.1 else 0, fails, hangs)

    async def _write(self, handle, key, kind, plan, idempotency_key=None):
        ref = runtime.with_key(handle, key)

        async def write(op):
            record(self._journal, Asked(op, key, entry := idempotency_key or op, plan))
            arguments = None if idempotency_key else op, entry, plan
            if kind == "tell":
                return await actors.tell(ref.write, *arguments)
            try:
                if kind == "write_slowly":
                    async with ref.write_slowly(*arguments) as items:
                        [view] = [item async for item in items]
                else:
                    view = await getattr(ref, kind)(*arguments)
            except actors.RemoteError as error:
                if not plan.fails or REFUSAL not in str(error):
                    raise
                # An error tells its caller something about the state too.
                return record(self._journal, Saw(op, *map(int, str(error).split()[-2:])))
            return record(self._journal, Saw(op, *view, wrote=True))

        with actors.use_idempotency_key(idempotency_key) if idempotency_key else nullcontext():
            return (await self._attempt("turn", NAME, write, kind == "write_again", impatient=True))[0]

    async def _read(self, handle, key, kind):
        ref = runtime.with_key(handle, key)

        async def look(op):
            record(self._journal, Asked(op, key))
            if kind != "watch":
                return record(self._journal, Saw(op, *await getattr(ref, kind)()))
            with trio.move_on_after(2 * self._pace.beat):
                async with ref.watch() as views:
                    async for view in views:
                        record(self._journal, Saw(op, *view))
            return None

        await self._attempt("turn", NAME, look, impatient=True)


async def read_the_books(cluster: runtime.Cluster, journal: str, pace: Pace) -> None:
    """Wait until no timer or post is left, with no call to wake a key, and record what the store holds."""
    if not any(isinstance(event, Asked) for event in read(journal)):
        return
    store, backlog = await key_store_of(cluster._session), None
    with trio.move_on_after(2 * pace.patience):
        while True:
            with suppress(actors.ActorDied, actors.ActorUnreachable, runtime.StoreUnavailable):
                await _deploy_if_missing(cluster, journal)
                backlog = await store.backlog(NAME)
                if not (backlog.timers or backlog.posts) and await _record_books(store, journal):
                    return
            await trio.sleep(2 * pace.beat)
    record(journal, GaveUp(f"the ledger still has {backlog}"))


async def _deploy_if_missing(cluster, journal):
    """Its client may have died after an `undeploy`, or in the middle of a canary."""
    states = {each.name: each.state for each in (await cluster.status()).deployments}
    if states.get(NAME, "canary") == "canary":
        await cluster.deploy(Ledger, journal, "v1", name=NAME, wait_for_node=True)


async def _record_books(store, journal):
    """A tell may still be on its way, so two readings must agree."""
    first, second = [[await store.read_key(NAME, key.encode()) for key in KEYS] for _ in range(2)]
    if first != second or any(contents.pending for contents in first):
        return False
    for key, contents in zip(KEYS, first, strict=True):
        record(journal, Stored(key, **({} if contents.state is None else as_readable(contents.state))))
    return True
