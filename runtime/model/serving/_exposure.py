"""What a deployment shows to the outside. It is stored with the spec, and is all that an ingress knows."""

import hashlib
import importlib.util
import math
import re
from dataclasses import dataclass, field

from actors import NameTaken
from actors.wire import Interface
from runtime.client.serving._openapi import describe_api
from runtime.model.serving._decorators import app_method, grpc_methods, public_methods, returns_bytes
from runtime.model.serving._protobuf import find_rpc

DEFAULT_REQUEST_TIMEOUT = 60.0
GRPC_ADVICE = "gRPC needs an extra; run pip install 'trio-actors[grpc]' on every node"

_ROUTE = re.compile(r"(/(?!\.+(/|$))[A-Za-z0-9_.~-]+)*/?")


@dataclass(frozen=True)
class PublicMethod:
    stream: bool
    idempotent: bool
    shielded: bool = False
    raw_reply: bool = False


@dataclass(frozen=True)
class Exposure:
    route: str | None
    methods: dict[str, PublicMethod]
    has_app: bool = False
    openapi: str = ""
    grpc_methods: dict[str, PublicMethod] = field(default_factory=dict)
    """By path, as in "/package.Service/Method"."""
    token_hash: str | None = None
    request_timeout: float = DEFAULT_REQUEST_TIMEOUT

    @property
    def grpc_services(self) -> set[str]:
        return {path.split("/")[1] for path in self.grpc_methods}

    def clash_with(self, other: "Exposure") -> str | None:
        if self.route is not None and self.route == other.route:
            return f"the route {self.route}"
        shared = self.grpc_methods.keys() & other.grpc_methods.keys()
        return f"the gRPC method {min(shared)[1:]}" if shared else None


def check_no_clash(exposure: Exposure | None, other_name: str, other: Exposure | None) -> None:
    if exposure and other and (clash := exposure.clash_with(other)):
        raise NameTaken(f"the deployment {other_name!r} already serves {clash}; undeploy it or pick another")


def hash_token(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def expose(
    interface: Interface,
    route: str | None,
    *,
    grpc: bool = False,
    bearer_token: str | None = None,
    request_timeout: float = DEFAULT_REQUEST_TIMEOUT,
    version: str | None = None,
) -> Exposure | None:
    _check_options(bearer_token, request_timeout)
    if route is None and not grpc:
        if bearer_token is not None:
            raise ValueError("a bearer token guards HTTP and gRPC only; pass `route` or `grpc=True` too")
        return None
    names, has_app, openapi = [], False, ""
    if route is not None:
        route = _check_route(route)
        names, has_app = public_methods(interface), app_method(interface) is not None
        if not names and not has_app:
            raise ValueError(
                f"{interface.cls.__name__} has nothing to serve at {route}: "
                "mark its public methods @runtime.endpoint, or the one that returns its app @runtime.asgi"
            )
        if not has_app:
            openapi = describe_api(interface, route, version, guarded=bearer_token is not None)
    return Exposure(
        route,
        {name: _describe(interface, name) for name in names},
        has_app,
        openapi,
        _expose_grpc(interface) if grpc else {},
        None if bearer_token is None else hash_token(bearer_token.encode()),
        float(request_timeout),
    )


def _check_options(token: object, timeout: object) -> None:
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise ValueError("a bearer token must be a string of printable ASCII, with no spaces and not empty")
    if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"request_timeout must be a number of seconds above 0, not {timeout!r}")


def _check_route(route: object) -> str:
    if not isinstance(route, str) or not route or not _ROUTE.fullmatch(route):
        raise ValueError(f"a route is a path such as '/embed', of letters, digits and _.~-, not {route!r}")
    if f"{route}/".startswith("/-/"):
        raise ValueError(f"paths under /- are the ingress's own; pick another route than {route!r}")
    return route.rstrip("/") or "/"


def _describe(interface: Interface, name: str) -> PublicMethod:
    handler = interface.handlers[name]
    raw_reply = returns_bytes(interface.signature(name))
    return PublicMethod(handler.stream, handler.idempotent, handler.shielded, raw_reply)


def _expose_grpc(interface: Interface) -> dict[str, PublicMethod]:
    if not all(map(importlib.util.find_spec, ("grpc", "grpc_health"))):
        raise ModuleNotFoundError(GRPC_ADVICE)
    methods = grpc_methods(interface)
    if not methods:
        raise ValueError(
            f"{interface.cls.__name__} has nothing to serve over gRPC: mark its methods @runtime.grpc_method"
        )
    for path, name in methods.items():
        find_rpc(interface, name, path)
    return {path: _describe(interface, name) for path, name in methods.items()}
