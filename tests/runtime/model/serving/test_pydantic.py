"""Pydantic models, in messages and as JSON."""

import enum
import inspect
import json
from datetime import date
from ipaddress import IPv4Address

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, RootModel, SecretStr, field_validator

import actors
from actors.wire import ValueCodec, interface_of, shape_of
from runtime.model.serving.json._codec import JsonCodec
from runtime.model.serving.json._schema import Schemas
from tests.libraries import needs_torch


class Size(enum.Enum):
    SMALL = "s"


class Part(BaseModel, frozen=True):
    count: int = Field(gt=0)


class Order(BaseModel):
    model_config = ConfigDict(extra="allow", use_enum_values=True)

    name: str = Field(alias="orderName")
    parts: list[Part] = []
    size: Size = Size.SMALL
    due: date = None

    @field_validator("name")
    @classmethod
    def mark(cls, name):
        return name + "!"


class Names(RootModel[list[str]]):
    pass


class Shop(actors.Actor):
    async def place(self, order: Order) -> Order:
        return order


@pytest.mark.parametrize("annotation", [Order, object])
def test_a_model_arrives_as_it_was_and_is_not_validated_again(annotation):
    order = Order(orderName="a", parts=[Part(count=1)], size="s", note=(1, 2))
    codec = ValueCodec(annotation, "order")
    copy = codec.decode(codec.encode(order))
    assert copy == order and copy.name == "a!"
    assert copy.model_dump(exclude_unset=True) == order.model_dump(exclude_unset=True)


def test_a_root_model_and_the_wrong_model():
    codec = ValueCodec(Names, "names")
    assert vars(codec.decode(codec.encode(Names(["a"])))) == vars(Names(["a"]))
    with pytest.raises(actors.EncodingError, match="expected Names"):
        codec.encode(Part(count=1))


def test_json_is_pydantics_own():
    codec = JsonCodec("Shop.place", interface_of(Shop).signature("place"), body_is_item=False)
    given = {"orderName": "a", "parts": [{"count": 1}], "size": "s", "due": "2030-01-02"}
    args, kwargs = codec.decode_arguments(json.dumps({"order": given}).encode(), None)
    [order] = [*args, *kwargs.values()]
    assert json.loads(codec.encode_result(order, None)) == given | {"orderName": "a!"}
    bad = given | {"parts": [{"count": 0}]}
    with pytest.raises(actors.EncodingError, match="greater than 0") as caught:
        codec.decode_arguments(json.dumps({"order": bad}).encode(), None)
    assert caught.value.path == "order.parts[0].count"
    schemas = Schemas({})
    schema = schemas.of(shape_of(Order)) | {"components": {"schemas": schemas.components}}
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(given) and not validator.is_valid(bad)


def test_field_types_and_numpy_scalars_work_outside_a_model():
    def visit(url: HttpUrl, address: IPv4Address) -> tuple[HttpUrl, dict, int, bool]: ...

    codec = JsonCodec("visit", inspect.signature(visit), body_is_item=False)
    _, given = codec.decode_arguments(b'{"url": "http://127.0.0.1/a", "address": "127.0.0.1"}', None)
    assert given == {"url": HttpUrl("http://127.0.0.1/a"), "address": IPv4Address("127.0.0.1")}
    reply = codec.encode_result((given["url"], {**given, "key": SecretStr("a")}, np.int8(1), np.True_), None)
    members = {"url": "http://127.0.0.1/a", "address": "127.0.0.1", "key": "**********"}
    assert json.loads(reply) == ["http://127.0.0.1/a", members, 1, True]
    with pytest.raises(actors.EncodingError, match="url: Input should be a valid URL"):
        codec.decode_arguments(b'{"url": "a", "address": "127.0.0.1"}', None)


@needs_torch
def test_a_tensor_is_a_reply():
    import torch

    codec = JsonCodec("scores", inspect.Signature(), body_is_item=False)
    assert (
        codec.encode_result({"a": torch.eye(2, dtype=torch.bfloat16)}, None) == b'{"a":[[1.0,0.0],[0.0,1.0]]}'
    )
