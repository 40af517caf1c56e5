"""Failing the deploy of an app that would start, and then be unable to answer its requests."""

import inspect

from actors import wire

_NEED_ASYNCIO = {"django": "Django", "channels": "Django", "quart": "Quart"}


def check_app(app: object, actor: wire.RunningActor, method: str) -> None:
    cls = actor.interface.cls
    if not callable(app):
        raise TypeError(f"{cls.__name__}.{method} must return an ASGI app, not {app!r}")
    if _is_wsgi(app):
        raise TypeError(
            f"{cls.__name__}.{method} returned a WSGI app. Return `asgiref.wsgi.WsgiToAsgi(app)`, and "
            f'declare the actor as `class {cls.__name__}(actors.Actor, loop="asyncio")`'
        )
    if actor.asyncio is None and (framework := _asyncio_framework(app)):
        raise TypeError(
            f"{framework} needs asyncio. Declare the actor as "
            f'`class {cls.__name__}(actors.Actor, loop="asyncio")`'
        )
    if unbound := _unbound_route(app, cls):
        raise TypeError(
            f"the route {cls.__name__}.{unbound} was added in the class's body, where `self` does not exist. "
            f'Remove its decorator, and add it in {cls.__name__}.{method}: `app.get("/path")(self.{unbound})`'
        )


def _is_wsgi(app: object) -> bool:
    """An ASGI app takes three arguments, and a WSGI app two."""
    call = app if inspect.isroutine(app) else getattr(app, "__call__", None)  # noqa: B004
    if not inspect.isfunction(getattr(call, "__func__", call)):
        return False
    assert callable(call)
    parameters = inspect.signature(call, follow_wrapped=False).parameters.values()
    return [each.kind for each in parameters] == [inspect.Parameter.POSITIONAL_OR_KEYWORD] * 2


def _asyncio_framework(app: object) -> str | None:
    packages = {each.__module__.partition(".")[0] for each in type(app).__mro__}
    if "quart_trio" in packages:
        return None
    return next((name for package, name in _NEED_ASYNCIO.items() if package in packages), None)


def _unbound_route(app: object, cls: type) -> str | None:
    """Ray Serve binds such routes. FastAPI alone takes `self` for a query parameter, and answers 422."""
    if not isinstance(routes := getattr(app, "routes", None), list):
        return None
    for route in routes:
        endpoint = getattr(route, "endpoint", None)
        if (
            inspect.isfunction(endpoint)
            and inspect.getattr_static(cls, endpoint.__name__, None) is endpoint
            and next(iter(inspect.signature(endpoint).parameters), None) == "self"
        ):
            return endpoint.__name__
    return None
