"""`multiplexed`, which turns a method that loads a model into a cache of the models that a replica holds."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol, TypeVar, cast, overload

import trio

from actors import wire
from runtime.base._checks import check_count
from runtime.base._public import public
from runtime.client.serving._model_cache import MAX_LOADED_MARK, ModelCache, models_of
from runtime.model.serving._request import HTTPError

S = TypeVar("S")
M = TypeVar("M")


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[[S, str], Awaitable[M]], /
    ) -> Callable[[S, str | None], Coroutine[object, None, M]]: ...
    @overload
    def __call__(self, method: Callable[[S, str], M], /) -> Callable[[S, str | None], Any]: ...


@public
def multiplexed(*, max_loaded: int = 3) -> _Decorator:
    """Mark the method that loads a model by its key, so that one deployment can serve many models.

        @runtime.multiplexed(max_loaded=3)
        async def load(self, key: str) -> Model: ...

        async def predict(self, x: float) -> float:
            return (await self.load(actors.current_key())).predict(x)

    Each replica keeps the `max_loaded` most recently used results, and requests with a routing key go to a
    replica that has that key's. Calls for a key that is loading wait for the same load, and an error is not
    kept. A plain `def` runs on a thread. A blocking method calls the loader without `await`.
    """
    check_count("max_loaded", max_loaded, 1)
    return cast(_Decorator, functools.partial(_decorate, max_loaded))


def _decorate(max_loaded: int, method: Callable[..., Any]) -> Callable[..., Any]:
    if not inspect.isfunction(method) or inspect.isgeneratorfunction(inspect.unwrap(method)):
        raise TypeError(f"@runtime.multiplexed is for a method that returns a model, not {method!r}")
    signature = inspect.signature(method)
    try:
        signature.bind("self", "key")
    except TypeError:
        raise TypeError(f"{method.__qualname__}: a multiplexed method takes `self` and a key") from None
    key_name = list(signature.parameters)[1 if len(signature.parameters) > 1 else 0]

    @functools.wraps(method, updated=())
    def load(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) != 1 or kwargs.keys() - {key_name}:
            raise TypeError(f"{method.__qualname__} is multiplexed, so it takes the key and nothing else")
        return call_loader(self, method, max_loaded, *args, *kwargs.values())

    vars(load)[MAX_LOADED_MARK] = max_loaded
    return wire.marked_async(load) if inspect.iscoroutinefunction(method) else load


def call_loader(instance: object, method: Callable[..., Any], max_loaded: int, key: object) -> Any:
    """Return a coroutine that gives the key's model or, on a thread, the model itself.

    Stored notebook code names this function.
    """
    if key is None:
        advice = "send the header X-Routing-Key, or call through runtime.with_key(handle, key)"
        raise HTTPError(400, f"this request has no routing key to say which model it is for; {advice}")
    if not isinstance(key, str):
        raise TypeError(f"{method.__qualname__} is multiplexed, so its key must be a string, not {key!r}")
    cache = models_of(instance).cache_for(method, max_loaded)
    actor = wire.running_actor_of(instance)
    if actor is None:
        return _get_without_actor(instance, method, cache, key)
    load = functools.partial(_run_loader, actor, instance, method, key)
    if wire.is_in_event_loop():
        return _get(actor, cache, key, load)
    if (found := cache.find(key)) is not None:
        return found.model
    return trio.from_thread.run(cache.get, actor, key, load, trio_token=_token_for_this_thread(actor))


async def _get(actor: wire.RunningActor, cache: ModelCache, key: str, load: Callable[[], Any]) -> Any:
    if (found := cache.find(key)) is not None:
        return found.model
    return await wire.on_trio(actor.actor_host, cache.get, actor, key, load)


async def _run_loader(
    actor: wire.RunningActor, instance: object, method: Callable[..., Any], key: str
) -> Any:
    if wire.handler_of(method).blocking:
        return await method(instance, key)
    if wire.is_async(method):
        return await actor.call_own(method, instance, key)
    return await actor.run_blocking(functools.partial(method, instance, key))


async def _get_without_actor(
    instance: object, method: Callable[..., Any], cache: ModelCache, key: str
) -> Any:
    """Serve an instance that was constructed directly, as in a unit test."""
    if (found := cache.find(key)) is not None:
        return found.model
    model = method(instance, key)
    return cache.put(key, await model if inspect.isawaitable(model) else model)


def _token_for_this_thread(actor: wire.RunningActor) -> trio.lowlevel.TrioToken | None:
    """Return None on a thread that Trio started, so that the task waiting for it does the work."""
    try:
        trio.from_thread.check_cancelled()
    except RuntimeError:
        return actor.actor_host.portal.token
    return None
