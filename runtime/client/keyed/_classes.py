"""What a keyed class must be like. `deploy` checks it, and a replica reads its state's type."""

import inspect
import typing
from collections.abc import Callable
from typing import Any

import actors
from actors import wire
from runtime.model.serving._decorators import app_method, grpc_methods
from runtime.model.serving._protobuf import find_rpc

_UNSET = object()


def state_of(
    cls: type[actors.Actor], context: wire.StoredContext
) -> tuple[wire.StoredCodec, Callable[[], bytes]] | None:
    """Return the codec of a class's `state` and what makes its first value, or None if it declares none."""
    declarer = next((each for each in cls.__mro__ if "state" in wire.annotations_of(each)), None)
    given = inspect.getattr_static(cls, "state", _UNSET)
    default = getattr(given, "class_default", () if given is _UNSET else (given,))
    if declarer is None:
        if default:
            raise TypeError(f"{cls.__name__}.state needs an annotation, as in `state: int = 0`")
        return None
    annotation = wire.evaluate_annotation(wire.annotations_of(declarer)["state"], declarer)
    codec = wire.StoredCodec(annotation, cls.__name__, "state", context)
    return codec, lambda: codec.encode(default[0] if default else _first_value(cls, annotation))


def _first_value(cls: type, annotation: Any) -> Any:
    members = typing.get_args(annotation) if wire.shape_of(annotation).kind == "union" else ()
    try:
        return None if type(None) in members else (typing.get_origin(annotation) or annotation)()
    except Exception as error:
        raise TypeError(
            f"{cls.__name__}.state starts as its type called with no arguments, which failed ({error}); "
            "give each field a default, or give `state` itself one in the class"
        ) from None


def check_keyed(cls: type[actors.Actor], endpoint: wire.Endpoint) -> None:
    """Raise `TypeError` for what a keyed class cannot have."""
    interface = wire.interface_of(cls)
    if (state := state_of(cls, wire.StoredContext(endpoint))) is not None:
        state[1]()
    if (app := app_method(interface)) is not None:
        raise TypeError(
            f"{cls.__name__}.{app}: a keyed actor cannot have an ASGI app; call it from another "
            "deployment's app"
        )
    for name, handler in interface.handlers.items():
        if handler.batching is not None:
            raise TypeError(
                f"{cls.__name__}.{name}: a keyed actor cannot have a batched method, as each call is its "
                "own transaction"
            )
    for path, name in grpc_methods(interface).items():
        if find_rpc(interface, name, path).takes_stream:
            raise TypeError(
                f"{cls.__name__}.{name}: a keyed actor cannot take a stream of requests; take one at a time"
            )
    for name in "reconfigure", "check_health":
        if hasattr(cls, name):
            raise TypeError(
                f"{cls.__name__}.{name}: a keyed replica has no one instance to call this on; rename or "
                "remove it"
            )
