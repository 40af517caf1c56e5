"""Encoding single values, and the arguments and results of methods, as bytes."""

from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any, TypeAlias

from msgpack import unpackb

from actors._base.class_names import printable
from actors._base.errors import EncodingError
from actors._values.decoding import reader_for
from actors._values.encoding import writer_for
from actors._values.mismatches import at, malformed
from actors._values.packing import TAG_MARKERS, Tag, pack_tree, set_aside, tag_of, unpack_tree
from actors._values.payloads import LARGE_BUFFER_BYTES, MultipartPayload
from actors._values.references import RefContext
from actors._values.shapes import plain_types, shape_of
from actors._values.shared import BorrowedBuffers, NotFetched, name_texts, shared_text_ids
from actors._values.walk import Hook, walk

_MAX_REMEMBERED_CALLS = 64


# A plain value up to this size is unpacked without options, which saves 3% of a streamed item's instructions.
_TINY_BYTES = 128

_Step: TypeAlias = dict[object, "_Step"]
_DEAD_END: _Step = {}
_COMPLETE = object()


class WrongArguments(EncodingError, TypeError):
    """A call has too many or too few arguments, or a keyword that the method does not take."""


class Slot:
    """The functions that write and read the values of one annotation."""

    def __init__(self, annotation: Any, label: str) -> None:
        shape = shape_of(annotation)
        self.label = label
        # Values of these types skip `convert`, which saves 11% of the instructions of an in-process call.
        self.plain = plain_types(shape)
        self.write = writer_for(shape)
        self.read = reader_for(shape)

    def convert(
        self, hook: Hook, value: Any, path: str, context: RefContext | None, buffers: list[bytes] | None
    ) -> Any:
        # Save the outer state, because a ref or a registered type may use a codec of its own.
        outer = walk.context, walk.depth, walk.buffers
        walk.context, walk.depth, walk.buffers = context, 0, buffers
        try:
            return hook(value)
        except Exception as error:
            mismatch = at(path, error)
            raise mismatch.for_caller(self.label) from mismatch.__cause__
        finally:
            walk.context, walk.depth, walk.buffers = outer


def _plain_calls(signature: Signature, slots: dict[str, Slot]) -> _Step:
    """Build a state machine that recognizes positional calls whose arguments need no converting.

    Each step maps the type of an argument to the next step. A step has the key `_COMPLETE` if the call may
    end there. This shortcut saves 5% of the instructions of an in-process call.
    """
    step: _Step = {_COMPLETE: _DEAD_END}
    for name, parameter in reversed(list(signature.parameters.items())):
        optional = parameter.default is not Parameter.empty
        if parameter.kind is Parameter.KEYWORD_ONLY and not optional:
            return _DEAD_END
        if parameter.kind is Parameter.VAR_POSITIONAL:
            step.update(dict.fromkeys(slots[name].plain, step))
        elif parameter.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
            step = dict.fromkeys(slots[name].plain, step)
            if optional:
                step[_COMPLETE] = _DEAD_END
    return step


def _cannot_pack(error: Exception, label: str, path: str) -> EncodingError:
    return EncodingError(f"cannot send the value: {error} (in {label}). Send it in smaller parts.", path)


def _cannot_unpack(error: Exception, label: str, path: str) -> EncodingError:
    if type(error) is NotFetched:
        return error
    return malformed(str(error) or type(error).__name__).for_caller(label, path)


class ValueCodec:
    """Encodes and decodes values of one annotation. Paths in its errors start with `path`, or `label`."""

    def __init__(
        self, annotation: Any, label: str = "value", path: str = "", multipart: bool = False
    ) -> None:
        self._slot = Slot(annotation, label)
        self._path = path or label
        self._multipart = multipart

    def encode(self, value: Any, context: RefContext | None = None) -> bytes:
        slot = self._slot
        buffers: list[bytes] | None = [] if self._multipart else None
        if type(value) not in slot.plain:
            value = slot.convert(slot.write, value, self._path, context, buffers)
        if shared_text_ids:
            value = name_texts(value, context)
        if type(value) is bytes and len(value) >= LARGE_BUFFER_BYTES and buffers is not None:
            value = set_aside(value, buffers)
        try:
            return MultipartPayload(pack_tree(value), buffers) if buffers else pack_tree(value)
        except Exception as error:
            raise _cannot_pack(error, slot.label, self._path) from None

    def decode(self, data: bytes | bytearray, context: RefContext | None = None) -> Any:
        slot = self._slot
        if slot.plain and len(data) <= _TINY_BYTES:
            try:
                if type(tree := unpackb(data)) in slot.plain:
                    return tree
            except ValueError:
                pass
        try:
            tree = unpack_tree(data)
        except Exception as error:
            raise _cannot_unpack(error, slot.label, self._path) from None
        return tree if type(tree) in slot.plain else slot.convert(slot.read, tree, self._path, context, None)


class SignatureCodec:
    """Encodes and decodes the arguments and result of one method. `signature` must not include `self`.

    With `multipart`, it may return a `MultipartPayload`. That can be sent in a call, but cannot be stored.
    """

    def __init__(self, label: str, signature: Signature, *, multipart: bool = False) -> None:
        self._multipart = multipart
        self.label = label
        self.signature = signature
        self._slots = {name: Slot(each.annotation, label) for name, each in signature.parameters.items()}
        # Caching `Signature.bind` saves 15% of an in-process call that `_plain_calls` does not cover.
        self._plans: dict[tuple[Any, ...], list[tuple[str, Slot]]] = {}
        self._plain_calls = _plain_calls(signature, self._slots)

        result = ValueCodec(signature.return_annotation, label, "return", multipart)
        self.encode_result = result.encode
        self.decode_result = result.decode

    def encode_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], context: RefContext | None
    ) -> bytes:
        tree: Sequence[Any] = args
        step = self._plain_calls
        for argument in args:
            kind = type(argument)
            is_large = kind is bytes and len(argument) >= LARGE_BUFFER_BYTES
            step = _DEAD_END if is_large else step.get(kind, _DEAD_END)
        buffers: list[bytes] | None = None
        if kwargs or _COMPLETE not in step:
            buffers = [] if self._multipart else None
            tree, kwargs = self._convert(args, kwargs, context, buffers, writing=True)
            if kwargs:
                tree = [TAG_MARKERS[Tag.KEYWORDS], kwargs, *tree]
        if shared_text_ids:
            tree = name_texts(tree, context)
        try:
            return MultipartPayload(pack_tree(tree), buffers) if buffers else pack_tree(tree)
        except Exception as error:
            raise _cannot_pack(error, self.label, "") from None

    def size_of_buffers(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], context: RefContext | None
    ) -> int:
        """Return how many bytes the arguments' large buffers would add, without copying them."""
        self._convert(args, kwargs, context, buffers := BorrowedBuffers(), writing=True)
        return sum(map(len, buffers))

    def decode_arguments(
        self, data: bytes | bytearray, context: RefContext | None
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        try:
            tree = unpack_tree(data)
        except Exception as error:
            raise _cannot_unpack(error, self.label, "") from None
        if type(tree) is list:
            step = self._plain_calls
            for argument in tree:
                step = step.get(type(argument), _DEAD_END)
            if _COMPLETE in step:
                return tree, {}
            tag = tag_of(tree)
            if tag is None:
                return self._convert(tree, {}, context, None, writing=False)
            kwargs = tree[1] if tag is Tag.KEYWORDS and len(tree) > 1 else None
            if type(kwargs) is dict and all(type(name) is str for name in kwargs):
                return self._convert(tree[2:], kwargs, context, None, writing=False)
        raise malformed("not a list of arguments").for_caller(self.label)

    def _convert(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        context: RefContext | None,
        buffers: list[bytes] | None,
        *,
        writing: bool,
    ) -> tuple[list[Any], dict[str, Any]]:
        count = len(args)
        plan = self._plans.get((count, *kwargs)) or self._plan(count, kwargs)
        values = [*args, *kwargs.values()]
        for index, (path, slot) in enumerate(plan):
            value = values[index]
            if type(value) not in slot.plain:
                hook = slot.write if writing else slot.read
                values[index] = slot.convert(hook, value, path, context, buffers)
            elif buffers is not None and type(value) is bytes and len(value) >= LARGE_BUFFER_BYTES:
                value = name_texts(value, context)
                values[index] = set_aside(value, buffers) if type(value) is bytes else value
        if not kwargs:
            return values, {}
        return values[:count], dict(zip(kwargs, values[count:], strict=True))

    def _plan(self, count: int, kwargs: dict[str, Any]) -> list[tuple[str, Slot]]:
        """Return the path and slot of each argument, for `count` positional ones and then `kwargs`."""
        try:
            bound = self.signature.bind(*range(count), **{name: name for name in kwargs})
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            problem = f"{error} (in {self.label}). Call it as {self.label}({names})."
            raise WrongArguments(printable(problem)) from None
        places: dict[int | str, tuple[str, Slot]] = {}
        for name, given in bound.arguments.items():
            slot, kind = self._slots[name], self.signature.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                places.update((place, (f"{name}[{index}]", slot)) for index, place in enumerate(given))
            elif kind is Parameter.VAR_KEYWORD:
                places.update((keyword, (f"{name}[{keyword!r}]", slot)) for keyword in given)
            else:
                places[given] = (name, slot)
        plan = [places[index] for index in range(count)] + [places[keyword] for keyword in kwargs]
        if len(self._plans) < _MAX_REMEMBERED_CALLS and len(plan) <= _MAX_REMEMBERED_CALLS:
            self._plans[count, *kwargs] = plan
        return plan
