"""The `except` clause that works on a local call works on a remote one. The original error is the oracle."""

import argparse
import csv
import decimal
import io
import json
import pickle
import re
import socket
import sqlite3
import struct
import subprocess
import sys
import threading
import tomllib
import traceback
import urllib.error
import zlib
from contextlib import closing
from typing import Literal
from xml.etree import ElementTree

import click
import httpx
import msgspec
import numpy
import pydantic
import pytest
import trio
from pydantic_core import PydanticCustomError

from actors import Overloaded, RemoteError, open_background
from tests.actors.values.test_remote_error import encoded, sent


def raised_by(function):
    with pytest.raises(Exception) as caught:
        function()
    return caught.value


def throw(error):
    raise error


def violate_constraint():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.executescript("create table t(a unique); insert into t values (1), (1)")


def parse_arguments():
    parser = argparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--count", type=int)
    parser.parse_args(["--count", "x"])


REQUEST = httpx.Request("GET", "http://127.0.0.1/")
COMMAND = click.Command("tool", params=[click.Option(["--count"], type=int)])
CASES = {
    "sqlite3": (violate_constraint, "sqlite_errorcode sqlite_errorname"),
    "json": (lambda: json.loads("{\n]"), "msg doc pos lineno colno"),
    "subprocess": (
        lambda: subprocess.run([sys.executable, "-S", "-c", "exit(3)"], check=True, capture_output=True),
        "returncode cmd stdout stderr",
    ),
    "subprocess timeout": (lambda: throw(subprocess.TimeoutExpired(["a"], 1, b"out")), "cmd timeout stdout"),
    "OSError": (lambda: open("/no/such/file"), "errno strerror filename"),  # noqa: SIM115
    "socket": (lambda: throw(socket.gaierror(-2, "unknown")), "errno"),
    "httpx status": (httpx.Response(429, request=REQUEST).raise_for_status, ""),
    "httpx timeout": (lambda: throw(httpx.ReadTimeout("slow", request=REQUEST)), ""),
    "click": (lambda: COMMAND.main(["--count", "x"], standalone_mode=False), "message exit_code"),
    "click exit": (lambda: throw(click.exceptions.Exit(3)), "exit_code"),
    "argparse": (parse_arguments, "argument_name message"),
    "re": (lambda: re.compile("("), "msg pattern pos"),
    "toml": (lambda: tomllib.loads("="), ""),
    "xml": (lambda: ElementTree.fromstring("<"), "code position"),
    "decimal": (lambda: decimal.Decimal(1) / 0, ""),
    "struct": (lambda: struct.unpack("i", b""), ""),
    "zlib": (lambda: zlib.decompress(b"x"), ""),
    "csv": (lambda: next(csv.reader([1])), ""),
    "msgspec": (lambda: msgspec.json.decode(b"1", type=str), ""),
    "numpy": (lambda: numpy.zeros(1).sum(axis=3), "axis ndim"),
    "trio": (lambda: throw(trio.TooSlowError()), ""),
}


@pytest.mark.parametrize("name", CASES)
def test_the_class_and_the_attributes_survive(name):
    function, attributes = CASES[name]
    original = raised_by(function)
    for error in sent(original, hops=2), pickle.loads(pickle.dumps(sent(original))):
        assert isinstance(error, type(original))
        assert isinstance(error, RemoteError)
        assert str(original) in str(error)
        for attribute in attributes.split():
            assert getattr(error, attribute) == getattr(original, attribute)
        assert "Remote traceback" in "".join(traceback.format_exception(error))


class WithDefault(Exception):
    lock = None


def test_an_attribute_that_could_not_travel_says_so():
    with_default = WithDefault()
    with_default.lock = threading.Lock()
    with urllib.error.HTTPError("http://127.0.0.1/", 404, "gone", {}, io.BytesIO()) as not_found:
        for original, attribute in [
            (raised_by(CASES["httpx status"][0]), "response"),
            (raised_by(CASES["httpx timeout"][0]), "request"),
            (raised_by(CASES["click"][0]), "ctx"),
            (with_default, "lock"),
            (not_found, "read"),
        ]:
            with pytest.raises(AttributeError, match="could not be sent"):
                getattr(sent(original, hops=2), attribute)
    with pytest.raises(AttributeError, match="has no attribute 'typo'"):
        _ = sent(with_default).typo


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=0)
    price: decimal.Decimal = pydantic.Field(le=decimal.Decimal("9.5"))
    sizes: list[Literal["s", "m"]]
    absent: str
    checked: str
    custom: str

    @pydantic.field_validator("checked")
    @classmethod
    def check(cls, value):
        raise ValueError("not today")

    @pydantic.field_validator("custom")
    @classmethod
    def refuse(cls, value):
        raise PydanticCustomError("refused", "{who} refuses", {"who": "the shop"})


BAD_ORDER = {"count": 0, "price": "10", "sizes": ["s", "xl"], "checked": "", "custom": ""}


@pytest.mark.parametrize(
    "validate",
    [
        lambda: Order(**BAD_ORDER),
        lambda: Order.model_validate_json(json.dumps(BAD_ORDER | {"sizes": 1})),
        lambda: Order.model_validate_json("{"),
    ],
)
def test_a_validation_error_keeps_its_errors(validate):
    original = raised_by(validate)
    error = sent(original, hops=2)
    assert isinstance(error, pydantic.ValidationError)
    assert isinstance(error, RemoteError)
    assert (error.title, error.json()) == (original.title, original.json())


def test_a_validation_error_shows_an_unsendable_input_as_text():
    error = sent(raised_by(lambda: pydantic.TypeAdapter(int).validate_python(threading.Lock())))
    assert [(each["type"], type(each["input"])) for each in error.errors()] == [("int_type", str)]


@pytest.mark.parametrize("hops", [1, 3])
def test_except_star_sees_the_members_of_a_group(hops):
    inner = ExceptionGroup("inner", [ConnectionResetError(104, "reset"), KeyError("k")])
    error = sent(ExceptionGroup("outer", [ConnectionError("down"), inner, Overloaded("full")]), hops)
    assert isinstance(error, RemoteError)
    seen = []
    try:
        raise error
    except* ConnectionError as group:
        seen.append((group.message, group.exceptions[0].args, group.exceptions[1].exceptions[0].errno))
    except* KeyError as group:
        seen.append(group.exceptions[0].message)
    except* RemoteError as group:
        seen.append(type(group.exceptions[0].__cause__))
    assert seen == [("outer", ("down",), 104), "inner", Overloaded]


def test_a_huge_group_is_bounded_and_keeps_a_member_of_each_class():
    group = ExceptionGroup("many", [*(ValueError("x" * 3000) for _ in range(3000)), KeyError("last")])
    assert len(encoded(group)) < 2**21
    assert isinstance(sent(group).exceptions[-1], KeyError)


def test_the_cause_travels_and_a_circle_of_causes_ends():
    original, cause = ValueError("outer"), KeyError("inner")
    original.__cause__, cause.__cause__ = cause, original
    error = sent(original, hops=2)
    assert isinstance(error.__cause__, KeyError)
    assert error.__cause__.args == ("inner",)


async def test_a_group_is_still_a_remote_error_after_it_has_left_a_nursery():
    inner = ExceptionGroup("inner", [KeyError(1), KeyError(2)])
    group = sent(raised_by(lambda: throw(ExceptionGroup("outer", [ValueError(), inner]))))
    with pytest.raises(RemoteError) as caught:
        async with open_background():
            raise group
    assert (str(caught.value), caught.value.remote_traceback) == (str(group), group.remote_traceback)
    assert isinstance(caught.value.exceptions[1], RemoteError)
    # A part of the group is a new error, which the original's message would describe wrongly.
    assert str(group.subgroup(ValueError)) == "outer (1 sub-exception)"
