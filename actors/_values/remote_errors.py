"""Encoding exceptions, and decoding them as a `RemoteError` that the original's `except` clause catches."""

import dataclasses
import reprlib
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import field
from functools import lru_cache
from typing import Any, TypeVar

import trio

from actors._base.class_names import printable
from actors._base.errors import ActorError, EncodingError, RemoteError
from actors._base.nurseries import lone_member
from actors._base.quick_dataclass import dataclass
from actors._base.tracebacks import add_advice, format_error, users_frames
from actors._values.classes import class_named, name_to_send
from actors._values.codec import ValueCodec
from actors._values.references import RefContext
from actors._values.validation_errors import (
    is_validation_error,
    join_validation_error,
    split_validation_error,
)

T = TypeVar("T")
F = TypeVar("F")
E = TypeVar("E", bound=BaseException)

_MAX_MESSAGE_LENGTH = 2_000
_MAX_TEXT_LENGTH = 32_000  # of a traceback, or of an argument that had to be shortened
_MAX_STATE_BYTES = 512 * 1024  # of all arguments and attributes together
_MAX_ITEMS = 64  # arguments, attributes, notes or base classes
_MAX_NAME_LENGTH = 300
_MAX_RELATED = 1000  # members of groups, and causes, in all
_MAX_RELATED_DEPTH = 8
_MAX_RELATED_TEXT_LENGTH = 256_000  # of all their tracebacks, notes and messages
_TRACEBACK_NOTE = "Remote traceback:\n"
_REPORT = "__remote_report__"
_MISSING = "__remote_missing__"
_ARGS = vars(BaseException)["args"]  # the real arguments, even if a subclass overrides `args`

# These control the flow of whatever catches them, so imitating one would end the caller's loop or task.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration, trio.EndOfChannel)


@dataclass(frozen=True, slots=True)
class _State:
    """An exception's classes and contents. Values are encoded separately, so a bad one spoils no other."""

    classes: list[str] = field(default_factory=list)  # in method resolution order
    args: list[bytes] = field(default_factory=list)
    attributes: dict[str, bytes] = field(default_factory=dict)
    left_out: dict[str, str] = field(
        default_factory=dict
    )  # the type of each attribute that could not be sent
    rows: list[dict[str, bytes]] = field(default_factory=list)  # the contents of a pydantic ValidationError


@dataclass(frozen=True, slots=True)
class _Report:
    type_name: str
    message: str
    traceback: str
    notes: list[str] = field(default_factory=list)
    state: _State = field(default_factory=_State)
    is_ours: bool = False  # an `ActorError`, which the caller must not take to be about its own call
    members: list["_Report"] = field(default_factory=list)  # of an exception group
    cause: "_Report | None" = None

    def __str__(self) -> str:
        return f"{self.type_name}: {self.message}" if self.message else self.type_name


@dataclass(slots=True)
class _Room:
    """What is left of the limits that an exception shares with its members and causes."""

    state_bytes: int = _MAX_STATE_BYTES
    related: int = _MAX_RELATED
    related_text: int = _MAX_RELATED_TEXT_LENGTH


_reports = ValueCodec(_Report, "error")
_values = ValueCodec(Any, "error")


def encode_error(error: BaseException, context: RefContext | None) -> bytes:
    """Encode an exception in a bounded number of bytes. This never raises."""
    try:
        if not isinstance(error, ActorError):
            add_advice(lone_member(error))
        return _reports.encode(_report_with_related(lone_member(error), context, _Room(), 0))
    except BaseException:
        name = _clipped(type(error).__name__, _MAX_NAME_LENGTH)
        return _reports.encode(_Report(name, "<the error could not be described>", ""))


def decode_error(data: bytes | bytearray, context: RefContext | None) -> RemoteError:
    """Decode an exception that a handler raised. This never raises."""
    try:
        report: _Report = _reports.decode(data)
    except EncodingError as unreadable:
        report = _Report("Exception", f"the remote error could not be read: {unreadable}", "")
    return _rebuild(report, context)


def _rebuild(report: _Report, context: RefContext | None) -> RemoteError:
    rebuilt = None if report.is_ours else _rebuild_remote(report, context)
    error = RemoteError(str(report)) if rebuilt is None else rebuilt
    notes = [*report.notes, _TRACEBACK_NOTE + report.traceback.rstrip()] if report.traceback else report.notes
    vars(error).update(type_name=report.type_name, remote_traceback=report.traceback, __notes__=list(notes))
    vars(error)[_REPORT] = report
    if report.is_ours:
        error.__cause__ = _rebuild_own(report, context)
    elif report.cause is not None:
        error.__cause__ = _rebuild(report.cause, context)
        error.__cause__.__notes__ = list(report.cause.notes)  # The error's own traceback already shows it.
    return error


def decode_own_error(data: bytes | bytearray, context: RefContext | None) -> ActorError:
    """Decode an `ActorError` with which the callee's process refused a call. This never raises."""
    error = decode_error(data, context)
    return own_error_in(error) or error


def own_error_in(error: RemoteError) -> ActorError | None:
    """The error of this library, such as `NameTaken`, that `error` stands for, if there is one."""
    cause = error.__cause__
    return cause if isinstance(cause, ActorError) and _is_ours(cause) else None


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


def _report_with_related(
    error: BaseException, context: RefContext | None, room: _Room, depth: int
) -> _Report:
    report = _report(error, context, room)
    if depth:
        room.related_text -= len(report.message) + len(report.traceback) + sum(map(len, report.notes))
        if room.related_text < 0:
            message = _clipped(report.message, _MAX_NAME_LENGTH)
            report = dataclasses.replace(report, message=message, traceback="", notes=[])
    if report.is_ours:
        return report
    limit = room.related if depth < _MAX_RELATED_DEPTH else 0
    members = _sample(error.exceptions, limit) if isinstance(error, BaseExceptionGroup) else []
    cause = error.__cause__ if len(members) < limit else None
    room.related -= len(members) + (cause is not None)
    return dataclasses.replace(
        report,
        members=[_report_with_related(each, context, room, depth + 1) for each in members],
        cause=None if cause is None else _report_with_related(cause, context, room, depth + 1),
    )


def _sample(members: tuple[BaseException, ...], limit: int) -> list[BaseException]:
    """Up to `limit` members in their order, with one of each class first, so that `except*` still matches."""
    firsts = {type(each): index for index, each in reversed(list(enumerate(members)))}
    chosen = list(dict.fromkeys([*firsts.values(), *range(len(members))]))[:limit]
    return [members[index] for index in sorted(chosen)]


def _report(error: BaseException, context: RefContext | None, room: _Room) -> _Report:
    notes = _attempt(lambda: _notes(error), None) or []
    earlier = vars(error).get(_REPORT)
    if isinstance(earlier, _Report):
        return _relayed(earlier, error, notes, context, room)
    is_ours = _is_ours(error)
    text = _attempt(lambda: format_error(error), None) or _frames(error)
    return _Report(
        _clipped(type(error).__name__, _MAX_NAME_LENGTH),
        _attempt(lambda: _clipped(str(error), _MAX_MESSAGE_LENGTH), "<str() failed>"),
        _clipped(text, _MAX_TEXT_LENGTH),
        notes,
        _state(error, context, room) if is_ours or _can_imitate(type(error)) else _State(),
        is_ours,
    )


def _relayed(
    report: _Report, error: BaseException, notes: list[str], context: RefContext | None, room: _Room
) -> _Report:
    """Update the report of an error that came from another actor, and is now passed on to our caller."""
    state = report.state
    # Encode again whatever could be restored here, since it may have changed or may hold refs. Pass on the
    # rest untouched, because the caller may know classes that this process does not.
    restored = error.__cause__ if report.is_ours else error
    if restored is not None and state.classes and class_named(state.classes[0]) in type(restored).__mro__:
        fresh = _state(restored, context, room)
        attributes = state.attributes | fresh.attributes
        if len(attributes) > _MAX_ITEMS or sum(map(len, attributes.values())) > _MAX_STATE_BYTES:
            attributes = fresh.attributes
        left_out = dict(list((state.left_out | fresh.left_out).items())[:_MAX_ITEMS])
        state = _State(state.classes, fresh.args, attributes, left_out, fresh.rows)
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
    return issubclass(cls, Exception) and not issubclass(cls, (*_CONTROL_FLOW, ActorError))


def _state(error: BaseException, context: RefContext | None, room: _Room) -> _State:
    def encoded(value: Any, *, needed: bool) -> bytes | None:
        for candidate in _candidates(value, needed):
            with suppress(BaseException):
                # The size in memory is a cheap way to skip a huge string or array without encoding it.
                if sys.getsizeof(candidate) > room.state_bytes:
                    continue
                if len(data := _values.encode(candidate, context)) <= room.state_bytes:
                    room.state_bytes -= len(data)
                    return data
        return None

    def needed(value: Any) -> bytes:
        return encoded(value, needed=True) or _values.encode("...")

    # Our errors build their text from their attributes, so every attribute is needed.
    is_ours = _is_ours(error)
    attributes: dict[str, bytes] = {}
    left_out: dict[str, str] = {}
    for name, value in _attempt(lambda: list(_attributes(error))[: 2 * _MAX_ITEMS], None) or []:
        if len(attributes) < _MAX_ITEMS and (data := encoded(value, needed=is_ours)):
            attributes[name] = data
        else:
            left_out[name] = _clipped(type(value).__name__, _MAX_NAME_LENGTH)
    args = [error.message] if isinstance(error, BaseExceptionGroup) else _ARGS.__get__(error)[:_MAX_ITEMS]
    rows = (
        _attempt(lambda: split_validation_error(error, needed), None)
        if is_validation_error(type(error))
        else None
    )
    # Leave out the base class `Exception`, which every `RemoteError` already has.
    bases = [cls for cls in type(error).__mro__[1:] if issubclass(cls, Exception) and cls is not Exception]
    return _State(
        [name_to_send(cls) for cls in (type(error), *bases[:_MAX_ITEMS]) if not issubclass(cls, RemoteError)],
        [needed(value) for value in args],
        attributes,
        left_out,
        rows or [],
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
        if base not in (BaseException, BaseExceptionGroup, object)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, types.MemberDescriptorType | types.GetSetDescriptorType)
        and _is_attribute(name)
        and not is_validation_error(base)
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


def _rebuild_remote(report: _Report, context: RefContext | None) -> RemoteError | None:
    members = [_rebuild(each, context) for each in report.members]
    for name in report.state.classes:
        with suppress(BaseException):  # some classes refuse to be subclassed
            if (cls := class_named(name)) and _can_imitate(cls):
                return _restore(_remote_class(cls), report.state, context, members, stand_in=False)
    return None


def _rebuild_own(report: _Report, context: RefContext | None) -> ActorError:
    for name in report.state.classes:
        with suppress(BaseException):
            if (cls := class_named(name)) and issubclass(cls, ActorError):
                error = _restore(cls, report.state, context, [], stand_in=True)
                if name_to_send(cls) != report.state.classes[0]:
                    error.args = (report.message,)  # the subclass's arguments do not fit its base
                if report.notes:
                    error.__notes__ = list(report.notes)
                str(error)  # This raises if a field is missing, and the loop then tries the base class.
                return error
    return ActorError(report.message)


@lru_cache(maxsize=256)
def _remote_class(cls: Any) -> type[RemoteError]:
    def text(error: RemoteError) -> str:
        report = vars(error).get(_REPORT)
        return BaseException.__str__(error) if report is None else str(report)

    def find_attribute(error: RemoteError, name: str) -> Any:
        # Check first, because the lookup could find the class's default and pass it off as the value.
        own = BaseException.__getattribute__(error, "__dict__")
        if name in own.get(_MISSING, ()) and name not in own:
            raise AttributeError(own[_MISSING][name])
        return cls.__getattribute__(error, name)

    def fall_back(error: RemoteError, name: str) -> Any:
        """The class's own `__getattr__` may rely on what is missing, and would hide why."""
        try:
            return cls.__getattr__(error, name)
        except Exception:
            if not vars(error).get(_MISSING):
                raise
        raise AttributeError(f"no attribute {name!r}: {next(iter(vars(error)[_MISSING].values()))}")

    def derive(group: Any, members: Any) -> Any:
        """A nursery rebuilds each group that leaves it. One with all its members must stay a RemoteError."""
        if len(members) != len(group.exceptions):
            return cls.derive(group, members)
        twin = BaseExceptionGroup.__new__(type(group), group.message, members)
        vars(twin).update(vars(group))
        return twin

    namespace = {
        "__getattribute__": find_attribute,
        **({"derive": derive} if issubclass(cls, BaseExceptionGroup) else {}),
        **({"__getattr__": fall_back} if hasattr(cls, "__getattr__") else {}),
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


def _restore(
    cls: type[E], state: _State, context: RefContext | None, members: list[RemoteError], *, stand_in: bool
) -> E:
    missing = "<could not be decoded here>"

    def decoded(data: bytes) -> Any:
        return _attempt(lambda: _values.decode(data, context), missing)

    error: E
    args = tuple(map(decoded, state.args))
    if issubclass(cls, BaseExceptionGroup):
        args = args[0], members
        error = BaseExceptionGroup.__new__(cls, *args)
    elif is_validation_error(cls):
        error = join_validation_error(cls, state.rows, decoded)
    else:
        error = _allocate(cls)
    _ARGS.__set__(error, args)
    slots = _slots(cls)
    problems = {
        name: f"its value, of type {kind}, could not be sent" for name, kind in state.left_out.items()
    }
    for name, data in state.attributes.items():
        value = decoded(data)
        if not _is_attribute(name):
            continue
        if value is missing and not stand_in:
            problems[name] = "its value was sent, but cannot be decoded here; import the value's class"
            continue
        if isinstance(error, SyntaxError) and not _suits_syntax_error(name, value):
            continue
        if name in slots:
            with suppress(AttributeError, TypeError, OverflowError):
                slots[name].__set__(error, value)
        else:
            vars(error)[name] = value
    if problems and not stand_in:
        vars(error)[_MISSING] = {
            name: f"the attribute {name!r} of this {cls.__name__} is missing, because {problem}. Catch the "
            "error in the method that raises it, and pass on what the caller needs"
            for name, problem in problems.items()
            # Python reads its own fields, such as those of a SyntaxError, in order to print a traceback.
            if _is_attribute(name)
            and not (name in slots and slots[name].__objclass__.__module__ == "builtins")
        }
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
