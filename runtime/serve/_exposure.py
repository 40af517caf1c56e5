"""What a deployment shows to the outside: the `endpoint` decorator, and its record in a spec."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Signature
from typing import Any, TypeVar

from actors.wire import Interface

F = TypeVar("F", bound=Callable[..., Any])

_ROUTE = re.compile(r"(/[A-Za-z0-9_.~-]+)*/?")


def endpoint(method: F) -> F:
    """Serve this method over HTTP, as `POST <route>/<method>`. No other method is public."""
    vars(method)["__runtime_endpoint__"] = True
    return method


@dataclass(frozen=True)
class PublicMethod:
    stream: bool
    idempotent: bool
    shielded: bool = False
    raw_reply: bool = False


@dataclass(frozen=True)
class Exposure:
    route: str
    methods: dict[str, PublicMethod]
    has_app: bool = False
    openapi: str = ""
    token_hash: str | None = None
    request_timeout: float = 60.0

    def clash_with(self, other: "Exposure") -> str | None:
        return f"the route {self.route}" if self.route == other.route else None


def public_methods(interface: Interface) -> list[str]:
    return [
        name for name in interface.handlers if hasattr(getattr(interface.cls, name), "__runtime_endpoint__")
    ]


def takes_bytes(signature: Signature) -> bool:
    match list(signature.parameters.values()):
        case [only]:
            return only.annotation is bytes and only.kind is not only.VAR_KEYWORD
    return False


def returns_bytes(signature: Signature) -> bool:
    return signature.return_annotation is bytes


def expose(interface: Interface, route: str | None) -> Exposure | None:
    if route is None:
        return None
    if not isinstance(route, str) or not route or not _ROUTE.fullmatch(route):
        raise ValueError(f"a route is a path such as '/embed', of letters, digits and _.~-, not {route!r}")
    handlers = {name: interface.handlers[name] for name in public_methods(interface)}
    if not handlers:
        raise ValueError(
            f"{interface.cls.__name__} has nothing to serve at {route}: "
            "mark its public methods @runtime.endpoint"
        )
    methods = {
        name: PublicMethod(
            each.stream, each.idempotent, each.shielded, returns_bytes(interface.signature(name))
        )
        for name, each in handlers.items()
    }
    return Exposure(route.rstrip("/") or "/", methods)
