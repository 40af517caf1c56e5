"""The type of a deployment's `user_config`, which the class's `reconfigure` declares."""

import inspect
from contextlib import suppress
from typing import Any

import actors
from actors.wire import ValueCodec, function_codec, interface_of

RECONFIGURE = "reconfigure"


def config_annotation(cls: type[actors.Actor]) -> Any:
    """Raises `TypeError` if the class cannot take a `user_config`."""
    interface = interface_of(cls)
    handler, member = interface.handlers.get(RECONFIGURE), inspect.getattr_static(cls, RECONFIGURE, None)
    if inspect.isfunction(member) and not (handler and (handler.stream or handler.batching)):
        signature = function_codec(handler.function if handler else member).signature
        with suppress(TypeError):
            return signature.parameters[list(signature.bind("self", "config").arguments)[-1]].annotation
    raise TypeError(
        f"user_config goes to the method `reconfigure`, and {cls.__name__} has none that takes one argument; "
        "add `async def reconfigure(self, config) -> None`"
    )


def config_codec(cls: type[actors.Actor]) -> ValueCodec:
    return ValueCodec(config_annotation(cls), f"{cls.__name__}.{RECONFIGURE}", "user_config")


def takes_config(cls: type[actors.Actor]) -> bool:
    with suppress(TypeError):
        config_annotation(cls)
        return True
    return False
