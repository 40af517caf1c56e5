"""The errors for a value that cannot be converted, and the path that says where in a message it is."""

import inspect
import reprlib
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from actors._base.class_names import printable
from actors._base.errors import EncodingError
from actors._values.packing import PLAIN_TYPES
from actors._values.shapes import TypeShape, built_in_for

MAX_VALUE_DEPTH = 100
_MAX_DETAIL_LENGTH = 500

_FUTURE, _COROUTINE, _GENERATOR = "a future", "a coroutine", "a generator"
_ADVICE_FOR_UNFINISHED = {
    _FUTURE: "Wait for it with result(), and send that.",
    _COROUTINE: "Await it, and send its result.",
    _GENERATOR: "Send a list, or yield the items from an actor's method that is marked @actors.stream.",
}


class Mismatch(Exception):
    """A value could not be converted. Each enclosing container adds its step to `path` as this propagates."""

    def __init__(self, problem: str, advice: str = "Change the value or the annotation.") -> None:
        self.problem = problem
        self.advice = advice
        self.path = ""

    def for_caller(self, label: str, root: str = "") -> EncodingError:
        problem = f"{self.problem} (in {label}). {self.advice}".rstrip()
        return EncodingError(printable(problem), printable(root + self.path))


class WrongType(Mismatch):
    def __init__(self, expected: TypeShape, found: str) -> None:
        super().__init__("")
        self.expected = expected
        self.found = found

    def for_caller(self, label: str, root: str = "") -> EncodingError:
        # The text is built only now, because a union raises and discards many of these.
        self.problem = f"expected {self.expected}, found {self.found}"
        self.advice = _ADVICE_FOR_UNFINISHED.get(self.found, self.advice)
        return super().for_caller(label, root)


class Unsendable(Mismatch):
    """The codec has no form for a value, though pickle may have."""

    def __init__(self, what: str, hint: str = "") -> None:
        super().__init__(
            f"cannot send {what}",
            f"{hint}Send built-in values or a dataclass, add the type with actors.register_type, "
            "or let it be pickled with actors.allow_pickle.",
        )


def unsendable(value: object) -> Unsendable:
    """The error for a value of an unknown class, with a hint if it looks like a common mistake."""
    what = f"a value of type {type(value).__qualname__}"
    if unfinished := _as_unfinished(value):
        error = Unsendable(unfinished)
        error.advice = _ADVICE_FOR_UNFINISHED[unfinished]  # Pickling or registering it could not help.
        return error
    if isinstance(value, type) or inspect.isroutine(value):
        return Unsendable(what, "To give a function or a class to a task, use it in a lambda that you run. ")
    if isinstance(value, AbstractContextManager | AbstractAsyncContextManager):
        return Unsendable(what, "If it is a block such as `share`, send what `with` gives. ")
    return Unsendable(what)


def _as_unfinished(value: object) -> str | None:
    """Describe a value that stands for results that are still to come."""
    if isinstance(value, Future):
        return _FUTURE
    if inspect.iscoroutine(value):
        return _COROUTINE
    return _GENERATOR if inspect.isgenerator(value) or inspect.isasyncgen(value) else None


class TooDeep(Mismatch):
    def __init__(self) -> None:
        super().__init__(f"the value is cyclic, or nested more than {MAX_VALUE_DEPTH} deep", "Flatten it.")


def malformed(what: str) -> Mismatch:
    return Mismatch(f"the data is malformed: {what}", "Check that both ends run the same release.")


def missing_field(shape: TypeShape) -> Mismatch:
    return Mismatch(f"{shape} lacks this field", "Supply it, or make it optional.")


def at(step: str, error: Exception) -> Mismatch:
    """Turn any error into a `Mismatch`, and put `step` at the front of its path."""
    if isinstance(error, Mismatch):
        mismatch = error
    elif isinstance(error, RecursionError):
        mismatch = TooDeep()
    elif isinstance(error, EncodingError):
        mismatch = Mismatch(str(error), "")
    else:
        detail = f"{type(error).__name__}: {str(error)[:_MAX_DETAIL_LENGTH]}".removesuffix(": ")
        mismatch = Mismatch(f"cannot convert the value: {detail}", "Check the value and its class.")
        mismatch.__cause__ = error
    mismatch.path = step + mismatch.path
    return mismatch


def describe(value: object) -> str:
    if value is None:
        return "None"
    cls = type(value)
    if cls in PLAIN_TYPES:
        return f"{cls.__name__} {brief(value)}"
    if unfinished := _as_unfinished(value):
        return unfinished
    return f"numpy.{cls.__name__}" if built_in_for(cls) is not cls else cls.__name__


def wrong_class(shape: TypeShape, value: object) -> WrongType:
    """The error for a value whose class `shape` does not admit. It tells apart two classes of one name."""
    cls = type(value)
    if cls.__name__ != shape.cls.__name__:
        return WrongType(shape, describe(value))
    if cls.__module__ == shape.cls.__module__:
        return WrongType(shape, f"another {cls.__name__}, since the class has been defined twice")
    return WrongType(shape, f"{cls.__module__}.{cls.__name__}, not the one in {shape.cls.__module__}")


def brief(value: Any) -> str:
    if type(value) is int and value.bit_length() > 128:  # repr refuses the very long ones
        return "..."
    try:
        return reprlib.repr(value[:64] if type(value) is bytes else value)
    except ValueError:
        return "..."
