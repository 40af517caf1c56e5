"""The decorators that make a method public, and finding the methods that have them."""

import inspect
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from runtime.base._public import public

if TYPE_CHECKING:
    from actors.wire import ActorInterface

F = TypeVar("F", bound=Callable[..., Any])

_ENDPOINT = "__runtime_endpoint__"
_ASGI = "__runtime_asgi__"
_GRPC = "__runtime_grpc__"


@public
def endpoint(method: F) -> F:
    """Serve this method over HTTP, as `POST <route>/<method>`.

    The body is a JSON object with a key for each parameter, even if there is only one.
    """
    return _mark(method, _ENDPOINT, True, "endpoint")


@public
def asgi(method: F) -> F:
    """Serve the ASGI app that this plain method returns under the deployment's route.

    Each replica calls the method once, after entering the actor's `lifespan`. Set `concurrency` on the class,
    or the app serves one request at a time. An open WebSocket needs no turn.

        @runtime.asgi
        def app(self) -> FastAPI:
            return FastAPI()
    """
    if inspect.iscoroutinefunction(method):
        raise TypeError(f"{method.__qualname__}: @runtime.asgi is for a plain def that returns the app")
    return _mark(method, _ASGI, True, "asgi")


@public
def grpc_method(name: str) -> Callable[[F], F]:
    """Serve the decorated method as the gRPC method with this full name, such as "shop.Catalog/Search".

    The method takes the request's message and returns the reply's. Where the .proto file says `stream`, it
    takes an `AsyncIterator` of requests, or is an `@actors.stream` of replies. Deploy it with `grpc=True`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"/?[\w.]+/\w+", name):
        raise ValueError(f'write @runtime.grpc_method("package.Service/Method"), not {name!r}')
    return lambda method: _mark(method, _GRPC, "/" + name.removeprefix("/"), "grpc_method")


def public_methods(interface: "ActorInterface") -> list[str]:
    return list(_marked_messages(interface, _ENDPOINT))


def grpc_methods(interface: "ActorInterface") -> dict[str, str]:
    """Return the name of the actor's method for each gRPC path."""
    methods: dict[str, str] = {}
    for name, path in _marked_messages(interface, _GRPC).items():
        if methods.setdefault(path, name) != name:
            raise ValueError(f"{methods[path]} and {name} both serve {path[1:]}; keep one")
    return methods


def app_method(interface: "ActorInterface") -> str | None:
    names = list(_marked(interface, _ASGI))
    if len(names) > 1:
        raise ValueError(f"{' and '.join(names)} are all marked @runtime.asgi; mount the apps in one")
    return names[0] if names else None


def takes_bytes(signature: inspect.Signature) -> bool:
    """Return whether a request's raw body is the only argument, instead of JSON."""
    match list(signature.parameters.values()):
        case [only]:
            return only.annotation is bytes and only.kind is not only.VAR_KEYWORD
    return False


def returns_bytes(signature: inspect.Signature) -> bool:
    return signature.return_annotation is bytes


def _mark(method: F, mark: str, value: object, decorator: str) -> F:
    if not inspect.isfunction(method):
        raise TypeError(f"@runtime.{decorator} is for a method defined with def or async def, not {method!r}")
    vars(method)[mark] = value
    return method


def _marked(interface: "ActorInterface", mark: str) -> dict[str, Any]:
    members = {name: inspect.getattr_static(interface.cls, name) for name in dir(interface.cls)}
    return {
        name: vars(member)[mark]
        for name, member in members.items()
        if inspect.isfunction(member) and mark in vars(member)
    }


def _marked_messages(interface: "ActorInterface", mark: str) -> dict[str, Any]:
    marked = _marked(interface, mark)
    for name in marked.keys() - interface.handlers.keys():
        interface.method(name)  # This raises an error that says how to make the method a message.
    return marked
