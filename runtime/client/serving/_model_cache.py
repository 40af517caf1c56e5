"""The models that one actor has loaded through its `multiplexed` methods."""

import gc
import inspect
import itertools
import logging
import time
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from actors import wire
from actors.basics import dataclass
from runtime.base._waiting import first_of
from runtime.services._serving import HeldModels

logger = logging.getLogger("runtime.serve")

MAX_LOADED_MARK = "__runtime_max_loaded__"
_ATTRIBUTE = "__runtime_models__"
_uses = itertools.count()


@dataclass(eq=False)
class _Entry:
    last_use: int
    is_loading: bool = True
    seconds: float | None = None
    """How long the load took. None unless it has succeeded."""
    model: Any = None
    error: Exception | None = None


class ModelCache:
    """The results of one method. Only `find` may be called from outside the actor's Trio thread."""

    def __init__(self, models: "Models", max_loaded: int) -> None:
        self.entries: dict[str, _Entry] = {}
        """The models that are loaded or loading. There are never more than `max_loaded`."""
        self._models = models
        self._max_loaded = max_loaded

    def find(self, key: str) -> _Entry | None:
        entry = self.entries.get(key)
        if entry is None or entry.seconds is None:
            return None
        entry.last_use = next(_uses)
        return entry

    def put(self, key: str, model: Any) -> Any:
        self._make_room(set())
        self.entries[key] = _Entry(next(_uses), is_loading=False, seconds=0.0, model=model)
        return model

    async def get(self, actor: wire.RunningActor, key: str, load: Callable[[], Awaitable[Any]]) -> Any:
        """Return the key's model, and load it if nobody else is doing so."""
        changes = self._models.changes
        while True:
            await changes.wait_until(lambda: key in self.entries or self._can_make_room())
            entry = self.entries.get(key) or await self._begin(actor, key, load)
            await changes.wait_until(lambda: not entry.is_loading)  # noqa: B023
            if entry.error is not None:
                raise entry.error
            if entry.seconds is not None:
                entry.last_use = next(_uses)
                return entry.model
            # The load ran in its caller's task, and was cancelled with it.

    async def _begin(self, actor: wire.RunningActor, key: str, load: Callable[[], Awaitable[Any]]) -> _Entry:
        mailbox = actor.mailbox
        self._make_room({each.key for each in mailbox.unanswered if each.started})
        self.entries[key] = entry = _Entry(next(_uses))
        self._models.note_change(began_load=True)
        if not mailbox.is_open or actor.threads.is_pinned_waiting():
            # A `lifespan` has no nursery for the load, and another task could not get the pinned thread.
            await self._fill(key, entry, load)
        else:
            # The load belongs to the actor, so that it goes on for other callers if this one leaves.
            halted = partial(mailbox.answers.wait_until, lambda: mailbox.halted)
            mailbox.nursery.start_soon(first_of, partial(self._fill, key, entry, load), halted)
        return entry

    async def _fill(self, key: str, entry: _Entry, load: Callable[[], Awaitable[Any]]) -> None:
        began = trio.current_time()
        try:
            entry.model = await load()
            entry.seconds = trio.current_time() - began
            logger.info("loaded the model %r in %.2f s", key, entry.seconds)
        except Exception as error:
            entry.error = error
            logger.info("could not load the model %r: %r", key, error)  # Its callers may all have left.
        finally:
            entry.is_loading = False
            if entry.seconds is None:
                del self.entries[key]
            self._models.note_change()

    def _can_make_room(self) -> bool:
        return sum(each.is_loading for each in self.entries.values()) < self._max_loaded

    def _make_room(self, keys_in_use: set[bytes | None]) -> None:
        """Drop a model before the next is loaded, so that the two are not in memory together."""
        if len(self.entries) < self._max_loaded:
            return

        def worth(key: str) -> tuple[bool, int]:
            # Dropping a model that a running request holds would free nothing.
            return key.encode(errors="surrogatepass") in keys_in_use, self.entries[key].last_use

        key = min((key for key, each in self.entries.items() if not each.is_loading), key=worth)
        is_in_use, _ = worth(key)
        logger.debug("dropping the model %r to make room", key)
        model = self.entries.pop(key).model
        # Many models contain reference cycles. One that allows no weak reference, such as a tuple, may too.
        reference = weakref.ref(model) if type(model).__weakrefoffset__ else None
        may_have_cycles = gc.is_tracked(model)
        del model
        if not is_in_use and may_have_cycles and (reference is None or reference() is not None):
            gc.collect()


class Models:
    """All the caches of one actor, and what its replica tells routers about them."""

    def __init__(self, cls: type) -> None:
        members = (inspect.getattr_static(cls, name) for name in dir(cls))
        marks = (vars(each).get(MAX_LOADED_MARK, 0) for each in members if inspect.isfunction(each))
        self.capacity: int = max(marks, default=0)
        """It is 0 if the class has no multiplexed method."""
        self.changes = wire.ChangeNotifier()
        self.stamp = 0
        self._last_load = 0.0
        self._caches: dict[object, ModelCache] = {}

    def cache_for(self, method: object, max_loaded: int) -> ModelCache:
        return self._caches.get(method) or self._caches.setdefault(method, ModelCache(self, max_loaded))

    def note_change(self, began_load: bool = False) -> None:
        self.stamp += 1
        if began_load:
            self._last_load = time.time()
        self.changes.notify()

    def describe(self) -> HeldModels:
        caches = list(self._caches.values())
        held = {
            key.encode(errors="surrogatepass"): each.seconds
            for cache in caches
            for key, each in cache.entries.items()
        }
        return HeldModels(self.stamp, held, self.capacity, self._last_load)


def models_of(instance: object) -> Models:
    attributes = vars(instance)
    models: Models = attributes.get(_ATTRIBUTE) or attributes.setdefault(_ATTRIBUTE, Models(type(instance)))
    return models
