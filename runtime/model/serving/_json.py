"""The bodies of HTTP requests and replies, checked against a method's annotations."""

import json
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

from actors import EncodingError
from actors.wire import MAX_VALUE_DEPTH, SignatureCodec, shape_of
from runtime.model.serving._json_document import check_document, describe
from runtime.model.serving._json_input import reader_for, reading
from runtime.model.serving._json_output import to_json
from runtime.model.serving._json_paths import brief, convert_at

_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, allow_nan=False, separators=(",", ":"))


class JsonCodec:
    """Reads a request's body as the arguments of one method, and writes its result.

    Only annotations decide which classes are built. JSON never carries a ref, in either direction,
    so `context` is accepted only for the sake of callers that also take a `SignatureCodec`.
    """

    def __init__(self, label: str, signature: Signature, *, body_is_item: bool) -> None:
        self._label = label
        self._body_is_item = body_is_item
        self._wire = SignatureCodec(label, signature)
        parameters = signature.parameters.values()
        self._readers = {each.name: reader_for(shape_of(each.annotation)) for each in parameters}
        variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self._named = {each.name: each for each in parameters if each.kind not in variadic}
        self._read_extra = next(
            (self._readers[each.name] for each in parameters if each.kind is Parameter.VAR_KEYWORD), None
        )

    def decode_arguments(self, data: bytes, context: object) -> tuple[Sequence[Any], dict[str, Any]]:
        try:
            with reading():
                return self._item(data) if self._body_is_item else self._keywords(data)
        except EncodingError as error:
            raise self._labelled(error) from error.__cause__

    def encode_result(self, value: Any, context: object) -> bytes:
        # The wire's own check, so that a result is refused over HTTP just when it is through a handle.
        self._wire.encode_result(value, None)
        try:
            text: str = convert_at("return", lambda result: _encoder.encode(to_json(result)), value)
        except EncodingError as error:
            raise self._labelled(error) from error.__cause__
        return text.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does

    def _labelled(self, error: EncodingError) -> EncodingError:
        return EncodingError(_printable(f"{error.problem} (in {self._label})"), _printable(error.path))

    def _item(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        name, read = next(iter(self._readers.items()))
        if not data.strip():
            raise EncodingError("the body is empty; send the item as JSON", name)
        item = _parse(data)
        convert_at(name, check_document, item)
        return [convert_at(name, read, item)], {}

    def _keywords(self, data: bytes) -> tuple[Sequence[Any], dict[str, Any]]:
        body = _parse(data) if data.strip() else {}
        if type(body) is not dict:
            raise EncodingError(
                f"expected a JSON object of arguments, found {describe(body)}; {self._usage()}"
            )
        kwargs = {}
        for name, value in body.items():
            read = self._readers[name] if name in self._named else self._read_extra
            if read is None or (name == "self" and name not in self._named):
                raise EncodingError(f"unknown argument; {self._usage()}", brief(name))
            convert_at(brief(name), check_document, value)
            kwargs[name] = convert_at(brief(name), read, value)
        args = []
        for name, parameter in self._named.items():
            if name not in kwargs and parameter.default is Parameter.empty:
                raise EncodingError("missing argument; add it to the JSON object", name)
            if parameter.kind is Parameter.POSITIONAL_ONLY:
                args.append(kwargs.pop(name, parameter.default))
        return args, kwargs

    def _usage(self) -> str:
        return (
            f"the arguments are {', '.join(self._named)}" if self._named else "there are no named arguments"
        )


def _parse(data: bytes) -> Any:
    try:
        return json.loads(data)  # which detects a BOM, UTF-16 and UTF-32
    except RecursionError:
        raise EncodingError(f"the body is nested more than {MAX_VALUE_DEPTH} deep; flatten it") from None
    except ValueError as error:
        raise EncodingError(f"the body is not JSON: {error}") from None


def _printable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
