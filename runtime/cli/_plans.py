"""Deployments as a command line or an application file asks for them, before the cluster is consulted."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Any

import actors
from actors.wire import interface_of
from runtime.client._deploy_options import ReplicaOptions
from runtime.client.code._imports import Imports
from runtime.client.code._target import import_target
from runtime.client.serving._exposing import expose
from runtime.model.serving._decorators import app_method, public_methods
from runtime.model.serving._exposure import Exposure


@dataclass(frozen=True)
class Peer:
    """A constructor argument that will become a handle to another deployment."""

    cls: type[actors.Actor]
    name: str


@dataclass(frozen=True)
class Plan:
    name: str
    cls: type[actors.Actor]
    imports: Imports
    exposure: Exposure | None
    options: ReplicaOptions
    args: tuple[Any, ...] = field(default=(), repr=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False)
    version: str | None = None
    max_unavailable: int = 0
    place: str = ""
    """The file and table that declare the deployment, as a prefix for error messages."""
    canary: float | None = None
    keeps_exposure: bool = False
    """Whether a canary is to be served where and how the deployment already is."""

    @property
    def peers(self) -> list[Peer]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Peer)]


def import_actor(target: str) -> type[actors.Actor]:
    cls = import_target(target)
    if not (isinstance(cls, type) and issubclass(cls, actors.Actor)):
        is_app = callable(cls) and not (isinstance(cls, type) or inspect.isroutine(cls))
        remedy = (
            "; to serve an ASGI app, return it from such a class's @runtime.asgi method" if is_app else ""
        )
        raise ValueError(f"{target} is not a subclass of actors.Actor{remedy}")
    return cls


def default_route(name: str) -> str:
    words = re.findall(r"[a-z0-9_]+", name.lower())
    if not words:
        raise ValueError(
            f"the name {name!r} has no ASCII letters to make a route of; give one, such as /model"
        )
    return "/" + "-".join(words)


def plan_exposure(
    cls: type[actors.Actor], name: str, route: str | bool | None, **ingress: Any
) -> Exposure | None:
    """Work out what the ingress serves. A `route` of None asks for the default, and False for no route."""
    interface = interface_of(cls)
    if route is None and (public_methods(interface) or app_method(interface)):
        route = default_route(name)
    try:
        return expose(interface, route if isinstance(route, str) else None, **ingress)
    except (TypeError, ModuleNotFoundError) as error:
        raise ValueError(str(error)) from None
