import asyncio
import json
import subprocess
import sys
import threading
import traceback
import types
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import trio

from actors._base.causes import Crashed, ProcessExited
from actors._base.errors import ActorDied, EncodingError, Overloaded, RemoteError, SpawnFailed, UnknownMethod
from actors._values.remote_errors import decode_error, decode_own_error, encode_error


def fail_with(error):
    raise error


def encoded(error):
    try:
        fail_with(error)
    except BaseException as raised:
        return encode_error(raised, None)


def sent(error, hops=1):
    for _ in range(hops):
        error = decode_error(encoded(error), None)
    return error


class Declined(ValueError):
    __slots__ = ("code",)

    def __init__(self, *, code):
        super().__init__("declined", code)
        self.code = code
        self.details = {"retry": (1, 2)}
        self.lock = threading.Lock()


class NoRoom(SpawnFailed):
    def __init__(self, needed):
        super().__init__(f"needs {needed}")
        self.needed = needed


@pytest.mark.parametrize("hops", [1, 3])
def test_an_error_is_also_its_original_class(hops):
    original = Declined(code=7)
    original.add_note("a note")
    error = sent(original, hops)
    assert isinstance(error, RemoteError)
    assert isinstance(error, Declined)
    assert (error.args, error.code, error.details) == (("declined", 7), 7, {"retry": (1, 2)})
    assert not hasattr(error, "lock")
    assert (error.type_name, str(error)) == ("Declined", "Declined: ('declined', 7)")
    assert error.remote_traceback.startswith(sent(Declined(code=7)).remote_traceback)
    assert error.__notes__[:-1] == ["a note"]
    assert "".join(traceback.format_exception(error)).count("Remote traceback") == 1


@pytest.mark.parametrize(
    ("original", "fields"),
    [
        (FileNotFoundError(2, "gone", "name"), ["errno", "strerror", "filename", "filename2"]),
        (BlockingIOError(11, "again", 5), ["characters_written"]),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["encoding", "object", "start", "end", "reason"]),
        (json.JSONDecodeError("bad", "{", 1), ["msg", "doc", "pos"]),
        (subprocess.CalledProcessError(1, ["ls"], b"out"), ["returncode", "cmd", "output"]),
        (SyntaxError("bad", ("file", 1, 2, "text")), ["filename", "lineno"]),
        (ModuleNotFoundError("no", name="thing"), ["name"]),
        (KeyError(("a", 1)), []),
        (MemoryError(), []),
        (Exception("\ud800"), []),
    ],
)
def test_the_fields_of_standard_errors_are_restored(original, fields):
    error = sent(original, hops=2)
    assert isinstance(error, type(original))
    for name in ["args", *fields]:
        assert getattr(error, name) == getattr(original, name)


@pytest.mark.parametrize(
    "original",
    [
        StopIteration(1),
        StopAsyncIteration(),
        trio.EndOfChannel(),
        SystemExit(1),
        asyncio.CancelledError(),
    ],
)
def test_errors_that_steer_control_flow_arrive_plain(original):
    error = sent(original, hops=2)
    assert (type(error), error.type_name, error.__cause__) == (RemoteError, type(original).__name__, None)


def test_a_group_of_one_is_unwrapped():
    assert isinstance(sent(ExceptionGroup("", [ExceptionGroup("", [KeyError("k")])])), KeyError)


def test_an_unknown_class_is_its_nearest_base_here_and_itself_further_on(monkeypatch):
    module = types.ModuleType("elsewhere")
    module.Missing = type("Missing", (KeyError,), {"__module__": "elsewhere"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "elsewhere", module)
        data = encoded(module.Missing("k"))
    midway = decode_error(data, None)
    assert isinstance(midway, KeyError)
    assert not isinstance(midway, module.Missing)
    data = encoded(midway)
    monkeypatch.setitem(sys.modules, "elsewhere", module)
    assert isinstance(decode_error(data, None), module.Missing)


def test_a_class_defined_in_a_function_matches_in_this_process():
    @dataclass(frozen=True)
    class Local(Exception):
        code: int

    @contextmanager
    def assigns_the_traceback():
        yield

    with pytest.raises(Local) as caught, assigns_the_traceback():
        raise sent(Local(3))
    assert caught.value.code == 3


def test_a_class_that_refuses_subclasses_arrives_as_its_base():
    class Sealed(LookupError):
        def __init_subclass__(cls):
            raise TypeError

    error = sent(Sealed())
    assert isinstance(error, LookupError)
    assert error.type_name == "Sealed"


@pytest.mark.parametrize("hops", [1, 3])
@pytest.mark.parametrize(
    "original", [ActorDied("db", True, ProcessExited(signal=9)), Overloaded("full"), NoRoom(4)]
)
def test_our_errors_become_the_cause_of_a_plain_one(original, hops):
    error = sent(original, hops)
    assert type(error) is RemoteError
    cause = error.__cause__
    assert (type(cause), vars(cause), str(cause)) == (type(original), vars(original), str(original))


@pytest.mark.parametrize("original", [EncodingError("bad", "a[0]"), UnknownMethod("no"), Overloaded("full")])
def test_a_refusal_arrives_as_itself(original):
    error = decode_own_error(encode_error(original, None), None)
    assert (type(error), vars(error), str(error)) == (type(original), vars(original), str(original))


def test_an_error_that_resists_inspection_still_arrives():
    class Awkward(ValueError):
        def __str__(self):
            raise SystemExit

        def __getattr__(self, name):
            raise RuntimeError

        @property
        def args(self):
            raise RuntimeError

    error = sent(Awkward(object()))
    assert isinstance(error, Awkward)
    assert "fail_with" in error.remote_traceback


def test_the_size_is_bounded():
    huge = "x" * 5_000_000
    original = ValueError(huge, [huge], *range(1000))
    vars(original).update({f"field{index}": "y" * 100_000 for index in range(100)})
    assert len(encoded(original)) < 2**20
    assert len(str(sent(original))) < 3000
    assert sent(ActorDied("db", True, Crashed("E", huge, huge))).__cause__.cause.type_name == "E"


def test_unreadable_data_still_gives_an_error():
    assert "could not be read" in str(decode_error(b"\xc1", None))
    assert "could not be read" in str(decode_own_error(b"", None))
