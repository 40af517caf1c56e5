"""Reads the body of an HTTP request as a method's arguments, and writes its result as the reply."""

import json
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

from actors import EncodingError
from actors.wire import MAX_VALUE_DEPTH, SignatureCodec, TypeShape, shape_of
from runtime.model.serving.json._errors import at, brief, wrong
from runtime.model.serving.json._reading import Reader, check_document
from runtime.model.serving.json._writing import to_json

# A smaller body is quick to parse whatever it holds, so checking its outline first would only add work.
LARGE_BODY_BYTES = 1 << 20

_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":"))


class JsonCodec:
    """The JSON of one method. The body is an object of arguments, or with `body_is_item` the only argument.

    The methods take `context` to match `SignatureCodec`. They ignore it, since JSON never carries a ref.
    """

    def __init__(self, label: str, signature: Signature, *, body_is_item: bool) -> None:
        self._label = label
        self._signature = signature
        self._body_is_item = body_is_item
        self._wire = SignatureCodec(label, signature)
        parameters = signature.parameters.values()
        self._shapes = {each.name: shape_of(each.annotation) for each in parameters}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self._named = {each.name: each for each in parameters if each.kind not in variadic}
        names = ", ".join(self._named)
        self._usage = f"the arguments are {names}" if names else "there are no named arguments"
        self._extra_shape = next(
            (self._shapes[each.name] for each in parameters if each.kind is Parameter.VAR_KEYWORD), None
        )

    def decode_arguments(self, data: bytes, context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        try:
            if len(data) >= LARGE_BODY_BYTES:
                # The import is here so that only a process that gets a large body pays for msgspec.
                from runtime.model.serving.json._outline import check_outline

                check_outline(data, self._signature, body_is_item=self._body_is_item)
            return self._item(data) if self._body_is_item else self._keywords(data)
        except EncodingError as error:
            raise self._labelled(error) from error.__cause__

    def encode_result(self, value: Any, context: object) -> bytes:
        # A result that a call through a handle would refuse, such as a cyclic one, is refused here too.
        self._wire.encode_result(value, None)
        try:
            text = _encoder.encode(to_json(value))
        except (EncodingError, ValueError) as error:
            located = at("return", error)
            raise self._labelled(located) from located.__cause__
        return _to_utf8(text)

    def _labelled(self, error: EncodingError) -> EncodingError:
        problem = f"{error.problem} (in {self._label})"
        return EncodingError(_to_utf8(problem).decode(), _to_utf8(error.path).decode())

    def _item(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        name, shape = next(iter(self._shapes.items()))
        if not data.strip():
            raise EncodingError("the body is empty; send the item as JSON", name)
        return [_read_argument(shape, _parse(data), name)], {}

    def _keywords(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        body = _parse(data) if data.strip() else {}
        if type(body) is not dict:
            raise EncodingError(f"{wrong('a JSON object of arguments', body)}; {self._usage}")
        args, kwargs = [], {}
        for name, value in body.items():
            shape = self._shapes[name] if name in self._named else self._extra_shape
            if shape is None or (name == "self" and name not in self._named):
                raise EncodingError(f"unknown argument; {self._usage}", brief(name))
            kwargs[name] = _read_argument(shape, value, brief(name))
        for name, parameter in self._named.items():
            if name not in kwargs and parameter.default is Parameter.empty:
                raise EncodingError("missing argument; add it to the JSON object", name)
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                args.append(kwargs.pop(name, parameter.default))
        return args, kwargs


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)  # This detects a BOM, UTF-16 and UTF-32.
    except RecursionError:
        raise EncodingError(f"the body is nested more than {MAX_VALUE_DEPTH} deep; flatten it") from None
    except ValueError as error:
        raise EncodingError(f"the body is not JSON: {error}") from None


def _read_argument(shape: TypeShape, value: Any, name: str) -> Any:
    try:
        check_document(value)
        return Reader().read(shape, value)
    except EncodingError as error:
        raise at(name, error) from error.__cause__


def _to_utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # This escapes a lone surrogate just as JSON does.
