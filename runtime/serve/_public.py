"""In a replica: the forms of its public methods that the ingress calls."""

from dataclasses import replace

from actors.wire import Interface, Method
from runtime.serve._exposure import public_methods
from runtime.serve._json import JsonCodec

HTTP_PREFIX = "http:"


def ingress_methods(interface: Interface) -> dict[str, Method]:
    """The ingress passes bodies through, so that it never needs the user's classes."""
    methods = {}
    for name in public_methods(interface):
        method = interface.method(name)
        codec = JsonCodec(method.label, interface.signature(name), body_is_item=bool(method.handler.batching))
        methods[HTTP_PREFIX + name] = replace(method, codec=codec)
    return methods
