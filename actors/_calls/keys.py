"""The routing key of the call that is being handled. Unlike a request id, it is not passed on."""

from contextvars import ContextVar

KEY_END = b"\xff"
"""In a call's header, whatever else a keyed actor needs follows the key and this, which is never in UTF-8."""

handled_key: ContextVar[bytes | None] = ContextVar("handled_key", default=None)
"""It stays as it travels, in UTF-8, until someone reads it."""

SEVERAL_KEYS = b"\xff several"
"""The key of a batch whose calls have different ones. It is not UTF-8, so no call can have it."""


def current_key() -> str | None:
    """Return the routing key of the call that this code is handling, or None if the call has none.

    The key comes from `runtime.with_key`, the header X-Routing-Key, or gRPC's metadata of that name. The
    calls that the handler makes do not inherit it.

        async def predict(self, x: float) -> float:
            model = await self.load(actors.current_key())
            return model.predict(x)
    """
    key = handled_key.get()
    if key is SEVERAL_KEYS:
        raise RuntimeError(
            "this batch has calls with several routing keys; call current_key() in the batched method "
            "itself, which then gets one batch for each key"
        )
    return text_of_key(key)


def text_of_key(key: bytes | None) -> str | None:
    return None if key is None else key.partition(KEY_END)[0].decode(errors="surrogatepass")
