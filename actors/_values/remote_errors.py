"""Encoding exceptions, and decoding them as a `RemoteError` that the original's `except` clause catches."""

import dataclasses
import reprlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from actors._base.class_names import printable
from actors._base.errors import ActorError, EncodingError, RemoteError
from actors._base.nurseries import lone_member
from actors._base.tracebacks import format_error, users_frames
from actors._values.classes import class_named, name_to_send
from actors._values.codec import ValueCodec
from actors._values.references import RefContext

T = TypeVar("T")
F = TypeVar("F")
E = TypeVar("E", bound=BaseException)

_MAX_MESSAGE_LENGTH = 2_000
_MAX_TEXT_LENGTH = 32_000  # of a traceback, or of an argument that had to be shortened
_MAX_STATE_BYTES = 512 * 1024  # of all arguments and attributes together
_MAX_ITEMS = 64  # arguments, attributes, notes or base classes
_MAX_NAME_LENGTH = 300
_TRACEBACK_NOTE = "Remote traceback:\n"
_REPORT = "__remote_report__"
_ARGS = vars(BaseException)["args"]  # the real arguments, even if a subclass overrides `args`

# These control the flow of whatever catches them, so imitating one would end the caller's loop or task.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, BaseExceptionGroup)


@dataclass(frozen=True, slots=True)
class _State:
    """An exception's classes and contents. Values are encoded separately, so a bad one spoils no other."""

    classes: list[str] = field(default_factory=list)  # in method resolution order
    args: list[bytes] = field(default_factory=list)
    attributes: dict[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Report:
    type_name: str
    message: str
    traceback: str
    notes: list[str] = field(default_factory=list)
    state: _State = field(default_factory=_State)
    is_ours: bool = False  # an `ActorError`, which the caller must not take to be about its own call

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


_reports = ValueCodec(_Report, "error")
_values = ValueCodec(Any, "error")


def encode_error(error: BaseException, context: RefContext | None) -> bytes:
    """Encode an exception in a bounded number of bytes. This never raises."""
    try:
        return _reports.encode(_report(lone_member(error), context))
    except BaseException:
        name = _clipped(type(error).__name__, _MAX_NAME_LENGTH)
        return _reports.encode(_Report(name, "<the error could not be described>", ""))


def decode_error(data: bytes | bytearray, context: RefContext | None) -> RemoteError:
    """Decode an exception that a handler raised. This never raises."""
    try:
        report: _Report = _reports.decode(data)
    except EncodingError as unreadable:
        report = _Report("Exception", f"the remote error could not be read: {unreadable}", "")
    rebuilt = None if report.is_ours else _rebuild_remote(report.state, context)
    error = RemoteError(str(report)) if rebuilt is None else rebuilt
    notes = [*report.notes, _TRACEBACK_NOTE + report.traceback.rstrip()] if report.traceback else report.notes
    vars(error).update(type_name=report.type_name, remote_traceback=report.traceback, __notes__=list(notes))
    vars(error)[_REPORT] = report
    if report.is_ours:
        error.__cause__ = _rebuild_own(report, context)
    return error


def decode_own_error(data: bytes | bytearray, context: RefContext | None) -> ActorError:
    """Decode an `ActorError` with which the callee's process refused a call. This never raises."""
    error = decode_error(data, context)
    return error.__cause__ if isinstance(error.__cause__, ActorError) else error


def _attempt(action: Callable[[], T], fallback: F) -> T | F:
    """Return `action()`, or `fallback` if it raises. It is for an exception's own code, which may fail."""
    try:
        return action()
    except BaseException:
        return fallback


def _clipped(text: str, limit: int) -> str:
    """Shorten `text` by cutting out its middle, since a traceback's first and last lines say the most."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return printable(text)


def _is_ours(error: BaseException) -> bool:
    return isinstance(error, ActorError) and not isinstance(error, RemoteError)


def _report(error: BaseException, context: RefContext | None) -> _Report:
    notes = _attempt(lambda: _notes(error), None) or []
    earlier = vars(error).get(_REPORT)
    if isinstance(earlier, _Report):
        return _relayed(earlier, error, notes, context)
    is_ours = _is_ours(error)
    text = _attempt(lambda: format_error(error), None) or _frames(error)
    return _Report(
        _clipped(type(error).__name__, _MAX_NAME_LENGTH),
        _attempt(lambda: _clipped(str(error), _MAX_MESSAGE_LENGTH), "<str() failed>"),
        _clipped(text, _MAX_TEXT_LENGTH),
        notes,
        _state(error, context) if is_ours or _can_imitate(type(error)) else _State(),
        is_ours,
    )


def _relayed(report: _Report, error: BaseException, notes: list[str], context: RefContext | None) -> _Report:
    """Update the report of an error that came from another actor, and is now passed on to our caller."""
    state = report.state
    # Encode again whatever could be restored here, since it may have changed or may hold refs. Pass on the
    # rest untouched, because the caller may know classes that this process does not.
    restored = error.__cause__ if report.is_ours else error
    if restored is not None and state.classes and class_named(state.classes[0]) in type(restored).__mro__:
        fresh = _state(restored, context)
        attributes = state.attributes | fresh.attributes
        if len(attributes) > _MAX_ITEMS or sum(map(len, attributes.values())) > _MAX_STATE_BYTES:
            attributes = fresh.attributes
        state = _State(state.classes, fresh.args, attributes)
    text = report.traceback
    if frames := _frames(error):
        text = _clipped(f"{text}\nIt then passed through:\n{frames}", 2 * _MAX_TEXT_LENGTH)
    return dataclasses.replace(report, traceback=text, notes=notes, state=state)


def _frames(error: BaseException) -> str:
    return _attempt(lambda: "".join(users_frames(traceback.extract_tb(error.__traceback__)).format()), "")


def _notes(error: BaseException) -> list[str]:
    notes = getattr(error, "__notes__", [])[:_MAX_ITEMS]
    return [_clipped(note, _MAX_MESSAGE_LENGTH) for note in notes if not note.startswith(_TRACEBACK_NOTE)]


def _can_imitate(cls: type) -> bool:
    if not issubclass(cls, Exception) or issubclass(cls, (*_CONTROL_FLOW, ActorError)):
        return False
    return not any(base.__module__.partition(".")[0] == "trio" for base in cls.__mro__)


def _state(error: BaseException, context: RefContext | None) -> _State:
    room = _MAX_STATE_BYTES

    def encoded(value: Any, *, needed: bool) -> bytes | None:
        nonlocal room
        for candidate in _candidates(value, needed):
            with suppress(BaseException):
                # The size in memory is a cheap way to skip a huge string or array without encoding it.
                if sys.getsizeof(candidate) > room:
                    continue
                if len(data := _values.encode(candidate, context)) <= room:
                    room -= len(data)
                    return data
        return None

    # Our errors build their text from their attributes, so every attribute is needed.
    is_ours = _is_ours(error)
    attributes = {
        name: data
        for name, value in _attempt(lambda: list(_attributes(error))[:_MAX_ITEMS], None) or []
        if (data := encoded(value, needed=is_ours))
    }
    args = _ARGS.__get__(error)[:_MAX_ITEMS]
    # Leave out the base class `Exception`, which every `RemoteError` already has.
    bases = [cls for cls in type(error).__mro__[1:] if issubclass(cls, Exception) and cls is not Exception]
    return _State(
        [name_to_send(cls) for cls in (type(error), *bases[:_MAX_ITEMS]) if not issubclass(cls, RemoteError)],
        [encoded(value, needed=True) or _values.encode("...") for value in args],
        attributes,
    )


def _candidates(value: Any, needed: bool) -> Iterator[Any]:
    """Yield the value, and then shorter substitutes to try if it cannot be sent."""
    yield value
    if (shorter := _attempt(lambda: _shortened(value), None)) is not None:
        yield shorter
    if needed:
        yield _attempt(lambda: _clipped(reprlib.repr(value), _MAX_MESSAGE_LENGTH), "...")


def _shortened(value: Any) -> Any:
    """Return a string, or a dataclass, with its long texts shortened. Return None for any other value."""
    if isinstance(value, str):
        return _clipped(value, _MAX_TEXT_LENGTH)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        texts = {name: _shortened(text) for name, text in fields.items() if type(text) is str}
        return dataclasses.replace(value, **texts)
    return None


def _slots(cls: type) -> dict[str, Any]:
    """Descriptors for what lives outside `__dict__`: `__slots__`, and fields such as `OSError.errno`."""
    return {
        name: descriptor
        for base in reversed(cls.__mro__)
        if base not in (BaseException, object)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, types.MemberDescriptorType | types.GetSetDescriptorType)
        and _is_attribute(name)
        and (base, name) != (AttributeError, "obj")  # the whole object that lacked the attribute
    }


def _is_attribute(name: object) -> bool:
    return type(name) is str and not name.startswith("__") and len(name) <= _MAX_NAME_LENGTH


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    for name, descriptor in _slots(type(error)).items():
        with suppress(AttributeError):
            value = descriptor.__get__(error)
            # A built-in field that is unset reads as None, but is printed differently once set to it.
            if value is not None or descriptor.__objclass__.__module__ != "builtins":
                yield name, value
    ours = ("type_name", "remote_traceback") if isinstance(error, RemoteError) else ()
    for name, value in vars(error).items():
        if _is_attribute(name) and name not in ours:
            yield name, value


def _rebuild_remote(state: _State, context: RefContext | None) -> RemoteError | None:
    for name in state.classes:
        with suppress(BaseException):  # some classes refuse to be subclassed
            if (cls := class_named(name)) and _can_imitate(cls):
                return _restore(_remote_class(cls), state, context, stand_in=False)
    return None


def _rebuild_own(report: _Report, context: RefContext | None) -> ActorError:
    for name in report.state.classes:
        with suppress(BaseException):
            if (cls := class_named(name)) and issubclass(cls, ActorError):
                error = _restore(cls, report.state, context, stand_in=True)
                if name_to_send(cls) != report.state.classes[0]:
                    error.args = (report.message,)  # the subclass's arguments do not fit its base
                if report.notes:
                    error.__notes__ = list(report.notes)
                str(error)  # This raises if a field is missing, and the loop then tries the base class.
                return error
    return ActorError(report.message)


@lru_cache(maxsize=256)
def _remote_class(cls: type) -> type[RemoteError]:
    def text(error: RemoteError) -> str:
        report = vars(error).get(_REPORT)
        return BaseException.__str__(error) if report is None else str(report)

    namespace = {
        "__module__": RemoteError.__module__,
        "__str__": text,
        "__repr__": lambda error: f"{type(error).__name__}({text(error)!r})",
        # A child process sends its errors to its parent in a pickle, and this class cannot be found by name.
        "__reduce__": lambda error: (decode_error, (encode_error(error, None), None)),
        # A frozen class would refuse the traceback that `contextlib` and Trio assign.
        "__setattr__": BaseException.__setattr__,
        # These hide any properties of the same names that the original class has.
        "type_name": "",
        "remote_traceback": "",
    }
    name = f"RemoteError[{cls.__name__}]"
    return types.new_class(name, (RemoteError, cls), {}, lambda body: body.update(namespace))


def _restore(cls: type[E], state: _State, context: RefContext | None, *, stand_in: bool) -> E:
    error = _allocate(cls)
    missing = "<could not be decoded here>"

    def decoded(data: bytes) -> Any:
        return _attempt(lambda: _values.decode(data, context), missing)

    _ARGS.__set__(error, tuple(map(decoded, state.args)))
    slots = _slots(cls)
    for name, data in state.attributes.items():
        value = decoded(data)
        if not _is_attribute(name) or (value is missing and not stand_in):
            continue
        if isinstance(error, SyntaxError) and not _suits_syntax_error(name, value):
            continue
        if name in slots:
            with suppress(AttributeError, TypeError, OverflowError):
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value
    return error


def _suits_syntax_error(name: str, value: Any) -> bool:
    """Check a field of a SyntaxError, since `traceback` trusts its type and pads to its offsets."""
    if name in ("lineno", "end_lineno", "offset", "end_offset"):
        return type(value) is int and abs(value) <= _MAX_STATE_BYTES
    return name not in ("msg", "filename", "text") or type(value) is str


def _allocate(cls: type[E]) -> E:
    """Create an instance without running any of the class's own code."""
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            with suppress(TypeError):  # only the base that sets the memory layout can do it
                error: E = base.__new__(cls)  # type: ignore[call-overload]
                return error
    raise TypeError(f"cannot allocate {cls}")
