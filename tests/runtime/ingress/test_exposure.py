import importlib.util
import json
import subprocess
import sys
from decimal import Decimal
from typing import Any, NamedTuple, NotRequired, TypedDict
from uuid import UUID

import jsonschema
import numpy
import openapi_spec_validator
import pytest
from numpy.typing import NDArray

import actors
import runtime
from actors.wire import interface_of
from runtime.client.serving._exposing import expose
from runtime.model.serving._request import pack_request
from runtime.worker.serving._ingress_methods import ingress_methods
from tests.runtime.ingress.cast import Shop, Size


class Point(NamedTuple):
    x: int
    y: int


class Options(TypedDict):
    depth: int
    name: NotRequired[str]


@pytest.mark.parametrize(
    ("route", "options", "advice"),
    [
        ("shop", {}, "a route is a path"),
        ("/a/../b", {}, "a route is a path"),
        ("/-/mine", {}, "the ingress's own"),
        ("/-", {}, "the ingress's own"),
        ("/shop", {"bearer_token": ""}, "not empty"),
        ("/shop", {"bearer_token": "a\n"}, "no spaces"),
        (None, {"bearer_token": "a"}, "pass `route`"),
        ("/shop", {"request_timeout": 0}, "above 0"),
        (None, {"cors_origins": ["*"]}, "pass `route`"),
        ("/shop", {"cors_origins": ["example.com"]}, "a scheme, an ASCII host"),
        ("/shop", {"cors_origins": ["https://example.com/app"]}, "not 'https://example.com/app'"),
        ("/shop", {"cors_origins": ["https://*.example.com"]}, "'.' alone"),
        ("/shop", {"cors_origins": True}, "must be a list"),
        (None, {"grpc": True}, "@runtime.grpc_method"),
    ],
)
def test_bad_options_say_what_to_do(route, options, advice):
    with pytest.raises(ValueError, match=advice):
        expose(interface_of(Shop), route, **options)


def test_an_endpoint_must_be_a_message():
    class Plain(actors.Actor):
        @runtime.endpoint
        def work(self): ...

    with pytest.raises(actors.ActorError, match="@actors.blocking"):
        expose(interface_of(Plain), "/plain")


def test_misplaced_decorators():
    async def app(self): ...

    with pytest.raises(TypeError, match="plain def"):
        runtime.asgi(app)
    with pytest.raises(ValueError, match="package.Service/Method"):
        runtime.grpc_method(app)


def test_grpc_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"trio-actors\[grpc\]"):
        expose(interface_of(Shop), None, grpc=True)


def test_importing_runtime_loads_no_server():
    script = "import runtime, sys; print(*{'uvicorn', 'grpc', 'numpy', 'google.protobuf'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout == b"\n"


@pytest.mark.parametrize(
    ("annotation", "value", "misfit"),
    [
        (Point, Point(1, 2), [1]),
        (Options, {"depth": 1}, {"name": "x"}),
        (dict[int, set[Size]], {1: {Size.LARGE}}, {"1": ["huge"]}),
        (list[bytes | None], [b"\xff", None], [1]),
        (tuple[UUID, Decimal, complex], (UUID(int=1), Decimal("1.5"), 1j), ["", "", 1]),
        (tuple[()], (), [1]),
        (NDArray[numpy.float32], numpy.ones((2, 2), numpy.float32), ["a"]),
        (list[Any], [1, "a"], {}),
    ],
)
def test_a_results_schema_fits_its_json(annotation, value, misfit):
    class Source(actors.Actor):
        @runtime.endpoint
        async def get(self, **extra: int) -> annotation: ...

    document = json.loads(expose(interface_of(Source), "/").openapi)
    openapi_spec_validator.validate(document)
    schema = document["paths"]["/get"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    [method] = ingress_methods(interface_of(Source)).values()
    assert validator.is_valid(json.loads(method.codec.encode_result(value, None)))
    assert not validator.is_valid(misfit)


def test_a_request_ends_with_its_result():
    codec = ingress_methods(interface_of(Shop))["http:pid"].codec
    codec.decode_arguments(pack_request("id-1", [], b""), None)
    assert runtime.current_request().id == "id-1"
    codec.encode_result(1, None)
    assert runtime.current_request() is None
